"""Search for the digits model's learning rate with Optuna, and register the best model in MLflow.

It needs the extra `sweep`.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from prefect import flow, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.task_runners import ThreadPoolTaskRunner

from flows.digits import digits_job
from prefect_trainer import JobFailed, stop_when, train
from tasks.digits import evaluate, prepare_digits
from tasks.promotion import promote, register

if TYPE_CHECKING:
    import optuna


class Judge:
    """Tells Optuna of each epoch's loss, and says whether the trial is worth going on with."""

    def __init__(self, trial: "optuna.Trial") -> None:
        self.trial, self.verdict = trial, ""

    def __call__(self, report) -> bool:
        if not math.isfinite(report.metrics.get("loss", 0)):
            self.verdict = f"diverged at step {report.step}"
        elif "epoch_loss" in report.metrics:
            self.trial.report(report.metrics["epoch_loss"], report.step)
            if self.trial.should_prune():
                self.verdict = f"stopped at step {report.step} of {report.total}: behind the others"
        return bool(self.verdict)


@task(task_run_name="trial", cache_policy=NO_CACHE)
def run_trial(study: "optuna.Study", epochs: int, backend: str, image: str | None, held_out: Path) -> dict:
    """A rate that fails is a finding, and does not end the sweep."""
    from optuna.trial import TrialState

    trial = study.ask()
    lr, judge = trial.suggest_float("lr", 1e-4, 1, log=True), Judge(trial)
    job = digits_job(image, epochs, lr)
    job.name, job.nodes, job.retries = f"digits trial {trial.number}", 1, 0
    try:
        with stop_when(judge):
            result = train(job, backend)
    except JobFailed as error:
        result = error.result
    found = {"trial": trial.number, "lr": lr, "accuracy": None, "job": result.id, "output": result.output}
    if result.status == "succeeded" and math.isfinite(result.metrics["loss"]):
        study.tell(trial, result.metrics["epoch_loss"])
        return found | {"accuracy": evaluate(result.output, held_out), "outcome": "finished"}
    study.tell(trial, state=TrialState.PRUNED if judge.verdict else TrialState.FAIL)
    return found | {"outcome": judge.verdict or (result.failure.message if result.failure else result.status)}


def show(trials: list[dict], best: dict | None) -> None:
    rows = [
        {
            "trial": each["trial"],
            "lr": f"{each['lr']:.3g}",
            "accuracy": "" if each["accuracy"] is None else f"{each['accuracy']:.1%}",
            "outcome": "★ best" if each is best else each["outcome"].partition("\n")[0][:200],
            "job": each["job"],
        }
        for each in sorted(trials, key=lambda each: each["trial"])
    ]
    create_table_artifact(rows, "digits-sweep")


@flow(task_runner=ThreadPoolTaskRunner(max_workers=2), log_prints=True)
def sweep(
    rates: list[float] = [0.005, 0.05, 0.5],  # noqa: B006 - the form shows a list, and nothing changes it
    epochs: int = 8,
    backend: str = "process",
    image: str | None = None,
    promote_to: str = "~/models/digits",
    suggested: int = 3,
    mlflow_uri: str | None = None,
) -> dict:
    """Train two at a time, stop the trials that fall behind, and promote the best model if it beats the last.

    Args:
        rates: The learning rates to try first.
        epochs: Passes over the training set.
        backend: process, docker, podman, or a saved backend's type-slug/name.
        image: An image with PyTorch, for a container backend.
        promote_to: The folder that gets the best model.
        suggested: How many more rates Optuna chooses.
        mlflow_uri: By default MLFLOW_TRACKING_URI, or else a database in that folder.
    """
    import mlflow  # noqa: F401 - if it is missing, that shows before any training
    import optuna

    # Seeded, so that a run that is retried or resumed finds the jobs that it had started.
    sampler = optuna.samplers.TPESampler(seed=0)
    study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    for lr in rates:
        study.enqueue_trial({"lr": lr})
    held_out = prepare_digits()
    running = [run_trial.submit(study, epochs, backend, image, held_out) for _ in range(len(rates) + suggested)]
    trials = [each.result() for each in running]
    finished = [each for each in trials if each["accuracy"] is not None]
    best = max(finished, key=lambda each: each["accuracy"], default=None)
    show(trials, best)
    if best is None:
        raise RuntimeError("No learning rate gave a model. The table digits-sweep says why.")
    folder = Path(promote_to).expanduser()
    if promote(best, folder):
        version = register(best, folder, mlflow_uri)
        print(f"Promoted the model of learning rate {best['lr']:.3g} to {folder}. It is version {version} in MLflow.")
    else:
        print(f"The best model, at {best['accuracy']:.1%}, is no better than the one in {folder}, which stays.")
    return best


if __name__ == "__main__":
    sweep()
