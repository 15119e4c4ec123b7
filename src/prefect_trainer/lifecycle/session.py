"""One step's hold on a job: its record, its engine and its observer."""

from __future__ import annotations

import fnmatch
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from prefect_trainer import engines
from prefect_trainer.engines.base import Engine, Launch
from prefect_trainer.lifecycle import record as records
from prefect_trainer.lifecycle.record import Record, now
from prefect_trainer.local.home import locked
from prefect_trainer.node.text import Masker
from prefect_trainer.spec.backends import BackendSettings
from prefect_trainer.spec.errors import EngineError, EngineUnavailable
from prefect_trainer.spec.result import Event
from prefect_trainer.supervision.observer import Observer

EVENTS = "events.jsonl"
ENGINE_PATIENCE = 300
T = TypeVar("T")
SecretLoader = Callable[[Mapping[str, str]], dict[str, str]]


@dataclass
class Context:
    """What the caller brings to each step. `secrets` turns variable-to-block-name into variable-to-value."""

    backend: BackendSettings | None = None
    observer: Observer = field(default_factory=Observer)
    secrets: SecretLoader = lambda names: {}


class Session:
    def __init__(self, record: Record, context: Context) -> None:
        self.record, self.context, self.observer = record, context, context.observer

    @cached_property
    def engine(self) -> Engine:
        return self.persistently(lambda: engines.connect(self.record.settings(self.context.backend)))

    def stop_requested(self) -> bool:
        if self.observer.wants_stop():
            self.record.stop_file.touch()
        return self.record.stop_file.exists()

    def persistently(self, work: Callable[[], T]) -> T:
        """Ride out an engine that is away, unless the job is being stopped."""
        began, warned = time.monotonic(), False
        while True:
            try:
                return work()
            except EngineUnavailable as error:
                if time.monotonic() - began > (10 if self.stop_requested() else ENGINE_PATIENCE):
                    raise
                if not warned:
                    self.observer.note(logging.WARNING, f"{error}. Trying again.")
                warned = True
                time.sleep(0.5)

    def mask(self, line: str) -> str:
        return (
            str(self._masker(line)) if self._masker else "(a line is left out: the secrets to mask could not be read)"
        )

    @cached_property
    def _masker(self) -> Masker | None:
        names = self.record.plan.job.secrets
        try:
            values = self.context.secrets(names)
        except Exception:  # the loader is the caller's, and none of its faults may end a running job
            return None
        return new_launch(self.record, values).masker() if values.keys() == names.keys() else None

    def announce(self, verb: str, message: str, details: dict[str, Any] | None = None) -> None:
        event = Event(time=now(), verb=verb, attempt=len(self.record.attempts), message=message, details=details or {})
        with (self.record.plan.folder / EVENTS).open("a", encoding="utf-8") as file:
            file.write(event.model_dump_json() + "\n")
        self.observer.event(event)

    def commit(self) -> None:
        """Save the record so that it outlasts this machine's crash."""
        self.record.save(sync=True)
        with suppress(EngineError):  # the local record stands, and the next commit tries again
            self.engine.store_record(self.record.id, self.record.text())


@contextmanager
def session(job_id: str, context: Context) -> Iterator[Session]:
    with locked(records.load(job_id).step_lock):
        yield Session(records.load(job_id), context)


def new_launch(record: Record, secrets: dict[str, str]) -> Launch:
    patterns = record.plan.job.copy_env
    copied = {name: value for name, value in os.environ.items() if any(fnmatch.fnmatchcase(name, p) for p in patterns)}
    return Launch(record.plan, len(record.attempts) + 1, record.labels(), copied, secrets, memo=record.memo)
