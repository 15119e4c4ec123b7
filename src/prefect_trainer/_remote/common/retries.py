"""Whether a failed attempt is followed by another, and when. An unwatched Slurm job decides by this too."""

from __future__ import annotations

from typing import NamedTuple

from prefect_trainer._remote.protocol.data import data

SETUP_RETRIES = 3
LONGEST_DELAY = 300
FREE = "free"  # in place of a budget


class Retry(NamedTuple):
    budget: str  # the one that it spends
    delay: float


@data
class Policy:
    retries: int
    interruption_retries: int
    no_retry_exit_codes: list[int]
    retry_delay: float | None

    def after(self, kind: str, exit_code: int | None, spent: dict[str, int], in_vain: int) -> Retry | None:
        """`in_vain` counts the last attempts in a row that made no progress. None if the job has failed for good."""
        if kind == "setup":
            budget, allowed = "setup", SETUP_RETRIES
        elif kind == "interrupted":
            budget, allowed = "interruption_retries", self.interruption_retries
        else:
            budget, allowed = "retries", 0 if exit_code in self.no_retry_exit_codes else self.retries
        if spent.get(budget, 0) >= allowed:
            return None
        if self.retry_delay is not None:
            return Retry(budget, self.retry_delay)
        delay = 2 ** min(in_vain - 1, spent.get(budget, 0), 10) if in_vain else 0
        if kind == "interrupted":  # nothing suggests that a first lost node will be lost again
            delay = max(delay - 1, 0)
        return Retry(budget, min(delay, LONGEST_DELAY))
