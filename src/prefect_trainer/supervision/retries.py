"""Whether a failed attempt is followed by another, and when."""

from __future__ import annotations

from typing import NamedTuple

from prefect_trainer.spec.job import Job
from prefect_trainer.spec.result import Failure
from prefect_trainer.spec.units import seconds
from prefect_trainer.storage.progress import WatchState

SETUP_RETRIES = 3
FALSE_STARTS = 2
HALF_WRITTEN = "half_written"
LONGEST_DELAY = 300


class Retry(NamedTuple):
    budget: str  # the one that it spends
    delay: float


def retry_without_checkpoint(state: WatchState, failure: Failure, spent: dict[str, int]) -> Retry | None:
    """For an attempt that failed as it would on loading a half-written file. Each death can have left one such."""
    could_not_load = failure.kind == "error" and not failure.signal and is_false_start(state, failure)
    deaths = max(sum(count for budget, count in spent.items() if budget != HALF_WRITTEN), 1)
    return (
        Retry(HALF_WRITTEN, 0) if state.is_unproven and could_not_load and spent.get(HALF_WRITTEN, 0) < deaths else None
    )


def next_retry(job: Job, failure: Failure, transient: bool, spent: dict[str, int]) -> Retry | None:
    """None if the job has failed for good."""
    if failure.kind == "timeout" or (failure.kind == "setup" and not transient):
        return None
    if failure.kind == "setup":
        budget, allowed = "setup", SETUP_RETRIES
    elif failure.kind == "interrupted":
        budget, allowed = "interruption_retries", job.interruption_retries
    else:
        budget, allowed = "retries", 0 if failure.exit_code in job.no_retry_exit_codes else job.retries
    used = spent.get(budget, 0)
    if used >= allowed:
        return None
    if job.retry_delay:
        return Retry(budget, seconds(job.retry_delay))
    delay = 2 ** min(used, 10)
    if failure.kind == "interrupted":  # nothing suggests that a first lost node will be lost again
        delay -= 1
    return Retry(budget, min(delay, LONGEST_DELAY))


def is_false_start(state: WatchState, failure: Failure) -> bool:
    """Whether an attempt failed by itself, and got no further than the checkpoint that it came from."""
    is_own_fault = failure.kind in ("error", "out_of_memory", "stalled")
    return is_own_fault and state.checkpoint == state.resumed_from and not state.has_advanced


def passed_over(false_starts: dict[str, int]) -> list[str]:
    """The checkpoints not to resume from."""
    return [name for name, count in false_starts.items() if count >= FALSE_STARTS]
