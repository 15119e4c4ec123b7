"""One step's hold on a job: its record, its engine and its observer."""

from __future__ import annotations

import fnmatch
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_fixed

from prefect_trainer import engines
from prefect_trainer.engines import registry
from prefect_trainer.engines.base import AnyEngine, Launch, Variables
from prefect_trainer.local.locks import locked
from prefect_trainer.node.text import Masker
from prefect_trainer.spec.backends import BackendSettings
from prefect_trainer.spec.errors import EngineError, EngineUnavailable
from prefect_trainer.spec.result import Event
from prefect_trainer.storage import history, records
from prefect_trainer.storage.records import Record, now
from prefect_trainer.supervision.observer import Observer

ENGINE_PATIENCE = 300
PATIENCE_WHEN_STOPPING = 10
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
    def engine(self) -> AnyEngine:
        return self.persistently(lambda: engine_of(self.record, self.context.backend))

    def stop_requested(self) -> bool:
        if self.observer.wants_stop():
            self.record.stop_file.touch()
        return self.record.stop_file.exists()

    def persistently(self, work: Callable[[], T]) -> T:
        """Ride out an engine that is away, unless the job is being stopped."""

        def is_out_of_patience(state: RetryCallState) -> bool:
            return (state.seconds_since_start or 0) > (
                PATIENCE_WHEN_STOPPING if self.stop_requested() else ENGINE_PATIENCE
            )

        def warn_once(state: RetryCallState) -> None:
            if state.outcome and state.attempt_number == 1:
                self.observer.note(logging.WARNING, f"{state.outcome.exception()}. Trying again.")

        away = retry_if_exception_type(EngineUnavailable)
        return Retrying(
            retry=away, stop=is_out_of_patience, wait=wait_fixed(0.5), before_sleep=warn_once, reraise=True
        )(work)

    def variables(self) -> Variables:
        job = self.record.plan.job
        return Variables(copied_variables(job.copy_env), self.context.secrets(job.secrets))

    def mask(self, line: str) -> str:
        if self._masker is None:
            return "(a line is left out: the secrets to mask could not be read)"
        return str(self._masker(line))

    @cached_property
    def _masker(self) -> Masker | None:
        try:
            variables = self.variables()
        except Exception:  # the loader is the caller's, and none of its faults may end a running job
            return None
        return variables.masker() if variables.secrets.keys() == self.record.plan.job.secrets.keys() else None

    def announce(self, verb: str, message: str, details: dict[str, Any] | None = None) -> None:
        event = Event(time=now(), verb=verb, attempt=len(self.record.attempts), message=message, details=details or {})
        history.add_event(self.record.folder, event)
        self.observer.event(event)

    def commit(self) -> None:
        self.record.commit()
        with suppress(EngineError):  # the local record stands, and the next commit tries again
            self.engine.store_record(self.record)


@contextmanager
def open_session(job_id: str, context: Context) -> Iterator[Session]:
    with locked(records.load(job_id).step_lock):
        yield Session(records.load(job_id), context)


def engine_of(record: Record, given: BackendSettings | None = None) -> AnyEngine:
    """The engine that runs a job. `given` may bring its credentials."""
    return engines.connect(registry.settings_of(record, given))


def copied_variables(patterns: list[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if any(fnmatch.fnmatchcase(name, p) for p in patterns)}


def new_launch(record: Record, engine: AnyEngine, attempt: int, variables: Variables) -> Launch[Any]:
    return Launch(record.plan, engine.workspace(record), attempt, record.labels(), variables, record.image_ids)
