"""From any number of reports to a few hundred points for each metric."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from prefect_trainer._remote.protocol.frames import Report
from prefect_trainer.supervision.account import is_number

MOST_METRICS = 12
MOST_BUCKETS = 300


class Point(NamedTuple):
    order: int
    attempt: int
    x: float
    y: float


class Series:
    """A metric's points, thinned to the lowest and highest of each stretch so that no spike is hidden."""

    def __init__(self, rank: int, buckets: int = MOST_BUCKETS) -> None:
        self.rank, self._most = rank, buckets
        self.count = self.not_finite = 0
        self.has_steps = False
        self._width = 1
        self._buckets: list[tuple[Point, Point]] = []
        self._ends: list[Point] = []

    def add(self, attempt: int, step: object, value: float) -> None:
        if not is_number(value):
            self.not_finite += 1
            return
        self.has_steps |= is_number(step)
        point = Point(self.count, attempt, step if is_number(step) else self.count + self.not_finite + 1, value)
        if self.count == self._width * self._most:
            pairs = zip(self._buckets[::2], self._buckets[1::2], strict=True)
            self._buckets, self._width = [_extremes(*left, *right) for left, right in pairs], self._width * 2
        if self.count % self._width == 0:
            self._buckets.append((point, point))
        elif not self._buckets[-1][0].y <= value <= self._buckets[-1][1].y:
            self._buckets[-1] = _extremes(*self._buckets[-1], point)
        self._ends = [*(self._ends[:1] or [point]), point]
        self.count += 1

    def points(self) -> list[Point]:
        return sorted({*self._ends, *(point for bucket in self._buckets for point in bucket)})


def collect(reports: Iterable[Report]) -> dict[str, Series]:
    """Build a series for each of the first numeric metrics to be reported, from the lowest rank that reports it."""
    found: dict[str, Series] = {}
    for report in reports:
        for name, value in report.metrics.items():
            series = found.get(name)
            if not isinstance(value, int | float) or (series is None and len(found) == MOST_METRICS):
                continue
            if series is None or report.rank < series.rank:
                series = found[name] = Series(report.rank)
            if report.rank == series.rank:
                series.add(report.attempt, report.step, value)
    return found


def _extremes(*points: Point) -> tuple[Point, Point]:
    return min(points, key=lambda point: point.y), max(points, key=lambda point: point.y)
