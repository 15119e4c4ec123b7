"""Whether a failed attempt is followed by another, and when."""

from __future__ import annotations

from prefect_trainer._remote.common.retries import Retry
from prefect_trainer.planning.plan import policy_of
from prefect_trainer.spec.job import Job
from prefect_trainer.spec.result import Failure
from prefect_trainer.state.progress import WatchState

MOST_FAILED_RESUMES = 2
HALF_WRITTEN = "half_written"
LONG_ENOUGH = 5  # seconds of running that count as progress, for a script that tells us of none


def retry_without_checkpoint(state: WatchState, failure: Failure, spent: dict[str, int]) -> Retry | None:
    """For an attempt that failed as it would on loading a half-written file. Each death can have left one such."""
    could_not_load = failure.kind == "error" and not failure.signal and is_failed_resume(state, failure)
    deaths = max(sum(count for budget, count in spent.items() if budget != HALF_WRITTEN), 1)
    return (
        Retry(HALF_WRITTEN, 0) if state.is_unproven and could_not_load and spent.get(HALF_WRITTEN, 0) < deaths else None
    )


def next_retry(job: Job, failure: Failure, transient: bool, spent: dict[str, int], in_vain: int) -> Retry | None:
    """None if the job has failed for good."""
    if failure.kind == "timeout" or (failure.kind == "setup" and not transient):
        return None
    return policy_of(job).after(failure.kind, failure.exit_code, spent, in_vain)


def may_restart_in_place(job: Job, spent: dict[str, int], is_in_store: bool) -> bool:
    """A node's own disk may hold checkpoints of the script's that the store lacks, and it could resume from those."""
    return job.retries > spent.get("retries", 0) and not (is_in_store and job.checkpoint_glob)


def has_progressed(state: WatchState) -> bool:
    if state.checkpoint != state.resumed_from and state.started:
        return True
    if state.resumed_from and state.step is not None:
        return state.has_advanced
    times = [node.time - node.started_at for node in state.nodes.values() if node.time and node.started_at]
    return state.first_step_at is not None or max(times, default=0) >= LONG_ENOUGH


def is_failed_resume(state: WatchState, failure: Failure) -> bool:
    """Whether an attempt failed by itself, and got no further than the checkpoint that it came from."""
    is_own_fault = failure.kind in ("error", "out_of_memory", "stalled")
    return is_own_fault and state.checkpoint == state.resumed_from and not state.has_advanced


def passed_over(false_starts: dict[str, int]) -> list[str]:
    """The checkpoints not to resume from."""
    return [name for name, count in false_starts.items() if count >= MOST_FAILED_RESUMES]
