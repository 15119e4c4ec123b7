"""Stopping a job by what it reports."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from prefect_trainer.spec.result import Report

conditions: ContextVar[tuple[Callable[[Report], object], ...]] = ContextVar("conditions", default=())


@contextmanager
def stop_when(condition: Callable[[Report], object]) -> Iterator[None]:
    """Give each report of the jobs that this block runs to `condition`, and stop a job once that is true.

    The job gets its grace period, and ends as cancelled unless it had finished already.
    """
    token = conditions.set((*conditions.get(), condition))
    try:
        yield
    finally:
        conditions.reset(token)
