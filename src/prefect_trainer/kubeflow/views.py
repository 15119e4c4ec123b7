"""Our runtimes and records, as Kubeflow's results."""

from __future__ import annotations

from prefect_trainer._remote import launchers
from prefect_trainer.kubeflow.results import UNKNOWN, Runtime, RuntimeKind, RuntimeTrainer, Step, TrainerType, TrainJob
from prefect_trainer.recipes import finetune
from prefect_trainer.spec import runtime as ours
from prefect_trainer.spec.job import Resources
from prefect_trainer.state.records import Record

CREATED, RUNNING, COMPLETE, FAILED = STATUSES = ("Created", "Running", "Complete", "Failed")
_POD_PHASES = {CREATED: "Pending", COMPLETE: "Succeeded"}


def fine_tunes(runtime: ours.Runtime) -> bool:
    return runtime.function == finetune.FUNCTION or runtime.command[:2] == ["tune", "run"]


def runtime_view(runtime: ours.Runtime, backend_kind: str) -> Runtime:
    builtin, in_cluster = fine_tunes(runtime), backend_kind == "kubernetes"
    framework = launchers.get(runtime.launcher).framework or runtime.launcher
    if runtime.launcher == "mpi":  # DeepSpeed, MLX and others share it
        framework = runtime.name.partition("-")[0]
    trainer = RuntimeTrainer(
        TrainerType.BUILTIN_TRAINER if builtin else TrainerType.CUSTOM_TRAINER,
        "torchtune" if builtin else framework,
        "local" if backend_kind == "process" else runtime.image or "",
        int(runtime.defaults.get("nodes", 1)),
        *_device(Resources(**runtime.defaults.get("resources", {}))),
    )
    return Runtime(
        runtime.name, trainer, RuntimeKind.CLUSTER_TRAINING_RUNTIME if in_cluster else RuntimeKind.TRAINING_RUNTIME
    )


def status_of(record: Record) -> str:
    """Return a job's status in Kubeflow's terms.

    A job counts as ended only once it is cleaned up, so that its files have reached its output.
    """
    if record.cleaned:
        return COMPLETE if record.status == "succeeded" else FAILED
    return RUNNING if record.watch.started or len(record.attempts) > 1 else CREATED


def job_view(record: Record, runtime: Runtime) -> TrainJob:
    status, steps = status_of(record), []
    for group in record.plan.groups:
        for node in group.node_names():
            end = (progress := record.watch.nodes.get(node)) and progress.end
            word = status if not end else COMPLETE if end.outcome == "succeeded" else FAILED
            word = _POD_PHASES.get(word, word) if record.backend_kind == "kubernetes" else word
            place = f"{record.id}-a{max(1, len(record.attempts))}-{node}"
            steps.append(Step(node, word, place, *_device(group.resources)))
    return TrainJob(record.plan.name, runtime, steps, len(steps), record.created_at, status)


def _device(resources: Resources) -> tuple[str, str]:
    if gpus := resources.gpus:
        return "gpu", str(len(gpus) if isinstance(gpus, list) else gpus)
    return ("cpu", f"{resources.cpus:g}") if resources.cpus else (UNKNOWN, UNKNOWN)
