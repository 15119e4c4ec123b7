"""Observers, which receive a job's output, reports and events while it runs."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from prefect_trainer._remote.protocol.frames import Report
from prefect_trainer._remote.protocol.log_lines import labelled
from prefect_trainer.spec.result import Event


class Observer:
    """The base observer, which writes to the `prefect_trainer` logger.

    Only `note` is called from more than one thread.
    """

    def __init__(self, logger: logging.Logger | logging.LoggerAdapter[Any] | None = None) -> None:
        self.logger = logger or logging.getLogger("prefect_trainer")

    def note(self, level: int, text: str) -> None:
        self.logger.log(level, "%s", text)

    def output(self, source: str, text: str) -> None:
        """Log one or more complete lines from `source`, such as `node-0 rank 1`."""
        if self.logger.isEnabledFor(logging.INFO):
            self.logger.info("%s", labelled(f"[{source}] ", text))

    def reports(self, reports: list[Report]) -> None:
        """Receive what ranks gave to `node.report`."""

    def sampled(self) -> None:
        """Called when a node has reported its use of CPUs, memory and GPUs."""

    def event(self, event: Event) -> None:
        self.note(logging.WARNING if event.verb in ("failed", "stalled", "retried") else logging.INFO, event.message)

    def tick(self) -> None:
        """Called a few times a second while a job is waited for."""

    def wants_stop(self) -> bool:
        return False

    def is_suspending(self) -> bool:
        """Return whether the stop that it wants lasts only until the job is resumed."""
        return False


class Guarded(Observer):
    """Wraps another observer so that none of its errors reach the job, and gives each warning to `keep` as well."""

    def __init__(self, other: Observer, keep: Callable[[str], None]) -> None:
        super().__init__(other.logger)
        self._other, self._keep = other, keep
        self._has_failed = False

    def note(self, level: int, text: str) -> None:
        if level >= logging.WARNING:
            self._keep(text)
        self._call(self._other.note, level, text)

    def output(self, source: str, text: str) -> None:
        self._call(self._other.output, source, text)

    def reports(self, reports: list[Report]) -> None:
        self._call(self._other.reports, reports)

    def sampled(self) -> None:
        self._call(self._other.sampled)

    def event(self, event: Event) -> None:
        self._call(self._other.event, event)

    def tick(self) -> None:
        self._call(self._other.tick)

    def wants_stop(self) -> bool:
        return self._other.wants_stop()

    def _call(self, method: Callable[..., None], *arguments: object) -> None:
        try:
            method(*arguments)
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                self.note(
                    logging.WARNING, f"Some of what the job says cannot be shown: {error!r}. Its log files have it."
                )
