"""How far a job has come, and how long it still needs."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

from prefect_trainer._remote.protocol.frames import Report
from prefect_trainer.reporting.figures import metrics_text, span_text
from prefect_trainer.supervision.account import is_number


class Pace:
    """Tracks a job's progress from the lowest rank that reports.

    The rate is that of recent steps, so a resumed job is judged fairly.
    """

    def __init__(self) -> None:
        self.step: float | None = None
        self.total: float | None = None
        self.metrics: dict[str, Any] = {}
        self._rank: int | None = None
        self._marks: deque[tuple[float, float]] = deque(maxlen=120)  # time and step, at most one a second
        self._time = 0.0

    def take(self, reports: list[Report]) -> None:
        for report in reports:
            if self._rank is not None and report.rank > self._rank:
                continue
            self._rank, step = report.rank, report.step
            self.metrics |= report.metrics
            if is_number(report.total) and report.total > 0:
                self.total = report.total
            if is_number(step):
                if self.step is not None and step < self.step:
                    self._marks.clear()
                self.step, self._time = step, report.time
                if not self._marks or self._time - self._marks[-1][0] >= 1:
                    self._marks.append((self._time, step))

    @property
    def share(self) -> float | None:
        """The fraction of the steps that is done, from 0 to 1, or None if unknown."""
        return None if self.step is None or not self.total else min(max(self.step / self.total, 0), 1)

    @property
    def remaining(self) -> float | None:
        marks = list(self._marks)  # the monitor's thread may clear them
        if self.step is None or not self.total or self.step >= self.total or not marks:
            return None
        since, first = marks[0]
        if self.step <= first or self._time <= since:
            return None
        return min((self.total - self.step) * (self._time - since) / (self.step - first), 1e9)

    def describe(self, *, running: bool = True) -> str:
        """Describe the progress in one line. The most useful parts come first, as the UI cuts the text short."""
        parts = [] if self.share is None else [f"{math.floor(round(self.share * 100, 6))}%"]
        if running and self.remaining is not None:
            parts.append(f"{span_text(self.remaining)} left")
        if self.step is not None:
            parts.append(f"step {self.step:.12g}" + (f" of {self.total:.12g}" if self.total else ""))
        return " · ".join(filter(None, (*parts, metrics_text(self.metrics))))
