"""What training code can call on a node. Standard library only, Python 3.9 and newer.

Outside a job these calls are harmless, so the same script runs under plain torchrun.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect_trainer._remote.common import checkpoints
from prefect_trainer._remote.rank import channel

__all__ = ["checkpoint", "latest_checkpoint", "output_dir", "report", "should_stop"]


def report(step: int | None = None, total: int | None = None, **metrics: object) -> None:
    """Record metrics, and progress if `step` and `total` are given. Tensors and NumPy values are converted."""
    channel.send("report", time=time.time(), step=step, total=total, metrics=metrics)


def output_dir() -> Path:
    """Return the folder that all nodes and attempts share. Outside a job, it is the current folder."""
    return Path(os.environ.get("TRAINER_OUTPUT_DIR") or os.getcwd())


def should_stop() -> bool:
    """Return True once the job was asked to stop.

    A job that calls this is left to end by itself, within its grace period.
    """
    return channel.stop_requested()


@contextmanager
def checkpoint(step: int, writers: int | None = None) -> Iterator[Path]:
    """Yield a folder to save a checkpoint into.

    The checkpoint is complete once `writers` ranks, by default all, have left the block without error.
    """
    if os.environ.get("TRAINER_OUTPUT_KEPT") == "false":
        raise RuntimeError("node.checkpoint: this job's nodes share no disk. Give the backend a `storage_claim`.")
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if writers is not None and not 1 <= writers <= ranks:
        raise ValueError(f"node.checkpoint: writers is {writers}, but must be from 1 to the {ranks} ranks")
    writers = writers or ranks
    from prefect_trainer._remote.rank import saving  # imported late, so that a rank starts sooner

    if channel.FOLDER not in os.environ:
        with saving.saving_alone(output_dir(), int(step), channel.rank(), writers) as folder:
            yield folder
        return
    # Only the head completes a checkpoint. If it is gone, so is the attempt, and this folder is left partial.
    name = channel.ask("enter", step=int(step), writers=writers).get("name")
    name = name or checkpoints.folder_name(os.environ["TRAINER_JOB_ID"], 0, int(step), 0)
    with saving.writing(checkpoints.path_of(output_dir(), name)) as folder:
        yield folder
    if error := channel.ask("leave", name=name).get("error"):
        raise OSError(f"the checkpoint {name} could not be marked as complete: {error}")


def latest_checkpoint() -> Path | None:
    """Return the checkpoint to resume from, or None. It is the same on every rank, and fixed for the entire attempt."""
    if "TRAINER_JOB_ID" not in os.environ:
        from prefect_trainer._remote.rank import saving

        return saving.latest(output_dir())
    pinned = os.environ.get("TRAINER_CHECKPOINT")
    return Path(pinned) if pinned else None
