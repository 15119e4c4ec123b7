"""Train the digits model at several learning rates at once, and promote the best."""

import json
import os
import shutil
from pathlib import Path

from prefect import flow, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.task_runners import ThreadPoolTaskRunner

from flows.digits import digits_job
from prefect_trainer import JobFailed, train
from tasks.digits import evaluate, prepare_digits


@task(task_run_name="learning rate {lr}", cache_policy=NO_CACHE)
def trial(lr: float, epochs: int, backend: str, image: str | None, held_out: Path) -> dict:
    """A rate that fails is a finding, and does not end the sweep."""
    job = digits_job(image, epochs, lr)
    job.name, job.nodes = f"digits lr {lr}", 1
    try:
        result = train(job, backend)
    except JobFailed as error:
        return {"lr": lr, "accuracy": None, "job": error.result.id, "output": error.result.output}
    return {"lr": lr, "accuracy": evaluate(result.output, held_out), "job": result.id, "output": result.output}


@task(cache_policy=NO_CACHE)
def promote(best: dict, folder: Path) -> None:
    """Renamed into place, so that whoever serves the model never reads half of one."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(Path(best["output"], "model.pt"), folder / "model.partial")
    os.replace(folder / "model.partial", folder / "model.pt")
    (folder / "model.json").write_text(json.dumps(best, indent=2))


@flow(task_runner=ThreadPoolTaskRunner(max_workers=2), log_prints=True)
def sweep(
    rates: list[float] = [0.005, 0.05, 0.5],  # noqa: B006 - the form shows a list, and nothing changes it
    epochs: int = 8,
    backend: str = "process",
    image: str | None = None,
    promote_to: str = "~/models/digits",
) -> dict:
    """Train once for each learning rate, two at a time, and copy the most accurate model to a folder.

    Args:
        rates: The learning rates to try.
        epochs: Passes over the training set.
        backend: process, docker, podman, or a saved backend's type-slug/name.
        image: An image with PyTorch, for a container backend.
        promote_to: The folder that gets the best model.
    """
    held_out = prepare_digits()
    running = [trial.submit(lr, epochs, backend, image, held_out) for lr in rates]
    trials = [each.result() for each in running]
    create_table_artifact([{name: each[name] for name in ("lr", "accuracy", "job")} for each in trials], "digits-sweep")
    finished = [each for each in trials if each["accuracy"] is not None]
    if not finished:
        raise RuntimeError("No learning rate gave a model. Each one's run says why.")
    best = max(finished, key=lambda each: each["accuracy"])
    promote(best, Path(promote_to).expanduser())
    print(f"Promoted the model of learning rate {best['lr']}, at {best['accuracy']:.1%}, to {promote_to}")
    return best


if __name__ == "__main__":
    sweep()
