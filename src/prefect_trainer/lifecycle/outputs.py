"""Who may write to an output folder: one job at a time, and over another's checkpoints only with `resume`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prefect_trainer import engines
from prefect_trainer.lifecycle import record
from prefect_trainer.local import owners
from prefect_trainer.local.home import locked, write_whole
from prefect_trainer.node import checkpoints
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import EngineError, InvalidJob

_WORKERS_FOLDER = re.compile(r"prefect-flow-run-\w{8}|tmp\w{8}prefect")


@contextmanager
def taking_output(plan: Plan) -> Iterator[None]:
    """The job holds the folder once the block has saved its record."""
    ours = plan.folder.parent
    try:
        ours.mkdir(parents=True, exist_ok=True)
        (ours / "holder.lock").touch()
    except OSError as error:
        raise InvalidJob(f"output: cannot write to {plan.local_output}: {error.strerror}") from None
    with locked(ours / "holder.lock"):
        check_output(plan)
        plan.folder.mkdir(exist_ok=True)
        write_whole(ours / "holder", plan.id)
        yield


def check_output(plan: Plan) -> None:
    if any(_WORKERS_FOLDER.fullmatch(name) for name in plan.local_output.parts):
        raise InvalidJob(
            f"output: {plan.output} is in the worker's temporary folder, which Prefect deletes when the run ends. "
            "Give an absolute path, or leave it out."
        )
    holder_file = plan.folder.parent / "holder"
    holder_id = holder_file.read_text() if holder_file.is_file() else ""
    holder = record.read(plan.folder.parent / holder_id) if re.fullmatch(r"[\w-]+", holder_id) else None
    if holder and holder.id != plan.id and _is_live(holder):
        raise InvalidJob(
            f"output: {plan.output} is in use by the job {holder.id}. "
            f"Wait for it, run `prefect-trainer stop {holder.id}`, or choose another folder."
        )
    if not plan.job.resume and checkpoints.any_by_others(plan.local_output, plan.id):
        raise InvalidJob(checkpoints.NEEDS_RESUME.format(output=plan.output))


def _is_live(holder: record.Record) -> bool:
    if holder.cleaned:
        return False
    if holder.is_watched() or (not holder.ended and owners.is_alive(holder.owner)):
        return True
    with suppress(EngineError):
        nodes = engines.connect(holder.settings()).nodes(holder.id)
        # Its files may still have to be copied back over ours.
        return any(node.phase != "exited" for node in nodes.values()) or "volumes" in holder.memo
    return True
