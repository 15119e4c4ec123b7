"""Passes what a job says on to its flow run."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.logging import get_run_logger

from prefect_trainer.lifecycle.record import Record
from prefect_trainer.reporting.runs import watching_for_cancel
from prefect_trainer.supervision.observer import Observer


class FlowObserver(Observer):
    def __init__(self, cancelled: threading.Event) -> None:
        super().__init__(get_run_logger())
        self._cancelled = cancelled

    def wants_stop(self) -> bool:
        return self._cancelled.is_set()


@contextmanager
def observing(record: Record | None) -> Iterator[Observer]:
    """For the length of one task. `record` is None while the job is being prepared."""
    with watching_for_cancel(record.origin if record else None) as cancelled:
        yield FlowObserver(cancelled)
