"""Whoever wants to hear of a job while it runs."""

from __future__ import annotations

import logging
from typing import Any

from prefect_trainer.node.frames import Report
from prefect_trainer.spec.result import Event
from prefect_trainer.storage.logs import labelled


class Observer:
    """Writes to the `prefect_trainer` logger. Only `note` is called from more than one thread."""

    def __init__(self, logger: logging.Logger | logging.LoggerAdapter[Any] | None = None) -> None:
        self.logger = logger or logging.getLogger("prefect_trainer")

    def note(self, level: int, text: str) -> None:
        self.logger.log(level, "%s", text)

    def output(self, source: str, text: str) -> None:
        """One or more whole lines from `source`, such as `node-0 rank 1`."""
        if self.logger.isEnabledFor(logging.INFO):
            self.logger.info("%s", labelled(f"[{source}] ", text))

    def reports(self, reports: list[Report]) -> None:
        """What ranks gave to `node.report`."""

    def event(self, event: Event) -> None:
        self.note(logging.WARNING if event.verb in ("failed", "stalled", "retried") else logging.INFO, event.message)

    def tick(self) -> None:
        """Called a few times a second while a job is waited for."""

    def wants_stop(self) -> bool:
        return False
