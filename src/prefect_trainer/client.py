"""Running and managing jobs with no flow."""

from __future__ import annotations

import builtins
import os
import re
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from prefect_trainer import resolve
from prefect_trainer.lifecycle import background
from prefect_trainer.lifecycle.finish import clean_up
from prefect_trainer.lifecycle.loop import exiting_on_sigterm, plain_steps, run_attempts
from prefect_trainer.lifecycle.prepare import dry_run, prepare
from prefect_trainer.lifecycle.session import Context, engine_of
from prefect_trainer.local import owners
from prefect_trainer.spec.backends import BackendSettings
from prefect_trainer.spec.errors import InvalidJob, JobFailed, TrainerError
from prefect_trainer.spec.job import Job, as_job
from prefect_trainer.spec.result import Event, JobResult, LogLine
from prefect_trainer.spec.runtime import CatalogSettings
from prefect_trainer.storage import history, records
from prefect_trainer.storage.records import Record

JobLike = Job | Mapping[str, Any] | str | os.PathLike[str]
_POLL = 0.05


class Client:
    """`backend` says where new jobs run. Any client can follow, stop or delete any job of this machine's user."""

    def __init__(
        self, backend: BackendSettings | str | None = None, catalog: CatalogSettings | str | None = None
    ) -> None:
        self._context = Context(resolve.backend(backend), secrets=resolve.secrets)
        self._catalog = resolve.catalog(catalog)

    def run(self, job: JobLike) -> JobResult:
        """Run a job to its end, with its retries. Raises `JobFailed` unless it succeeds."""
        with exiting_on_sigterm():
            job_id = prepare(as_job(job), self._catalog, self._context).id
            result = run_attempts(job_id, plain_steps(job_id, self._context))
        if result.status != "succeeded":
            raise JobFailed(result)
        return result

    def submit(self, job: JobLike) -> str:
        """Start a job under a background process, which retries it and cleans up, and give its id."""
        job_id = prepare(as_job(job), self._catalog, self._context, detached=True).id
        background.detach(records.load(job_id), self._context)
        return job_id

    def dry_run(self, job: JobLike) -> dict[str, Any]:
        """Check a job, and give what would be sent to the engine. Nothing is started or written."""
        return dry_run(as_job(job), self._catalog, self._context)

    def get(self, job_id: str) -> JobResult:
        return self._current(records.load(job_id)).result()

    def list(self) -> builtins.list[JobResult]:
        """Oldest first."""
        return [self._current(record).result() for record in records.all_records()]

    def wait(self, job_id: str, timeout: float | None = None) -> JobResult:
        """Wait until the job has ended and is cleaned up. After `timeout` seconds, raise `TimeoutError`."""
        began, adoptions = time.monotonic(), 0
        while not (record := records.load(job_id)).cleaned:
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"Job {job_id} is still {record.status} after {timeout:g} s")
            if _is_abandoned(record):
                if (adoptions := adoptions + 1) > 3:
                    raise TrainerError(f"The watcher of job {job_id} keeps failing: see {record.control}/watcher.txt")
                background.detach(record, self._context)
            time.sleep(min(_POLL + waited / 100, 0.5))
        return record.result()

    def stop(self, job_id: str) -> JobResult:
        """Give the job its grace period to save, then remove its nodes."""
        record = records.load(job_id)
        if not record.ended:
            record.stop_file.touch()
        while not (record := records.load(job_id)).cleaned:
            if record.is_watched():
                time.sleep(_POLL)
            else:
                clean_up(job_id, self._context)
        return record.result()

    def delete(self, job_id: str) -> None:
        """Stop the job, remove any kept nodes, and forget it. Its output folder stays."""
        self.stop(job_id)
        record = records.load(job_id)
        if record.kept:
            engine_of(record, self._context.backend).remove(job_id)
        while record.is_watched():  # its watcher reads the record once more
            time.sleep(_POLL)
        records.forget(job_id)

    def events(self, job_id: str) -> builtins.list[Event]:
        return history.events(records.load(job_id).folder)

    def logs(
        self,
        job_id: str,
        *,
        follow: bool = False,
        node: int | str | None = None,
        rank: int | None = None,
        attempt: int | None = None,
        tail: int | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        regex: str | None = None,
        stream: Literal["stdout", "stderr"] | None = None,
    ) -> Iterator[LogLine]:
        """The job's lines, of every attempt unless one is named. `node` is a number from 0, or a name."""
        record = self._current(records.load(job_id))
        names = {str(number): name for number, name in enumerate(record.plan.node_names())}
        node_name = None if node is None else names.get(str(node), str(node))
        if node_name not in (None, *names.values()):
            raise InvalidJob(f"node: the job has no node {node}; it has {', '.join(list(names.values())[:8])}")
        try:
            pattern = re.compile(regex or "")
        except re.error as error:
            raise InvalidJob(f"regex: {error}") from None
        start, end = since and since.astimezone(), until and until.astimezone()
        offsets: dict[Path, int] = {}

        def read() -> Iterator[LogLine]:
            for line in history.log_lines(record.folder, offsets, attempt, node_name):
                in_time = (not start or line.time >= start) and (not end or line.time <= end)
                if (
                    in_time
                    and rank in (None, line.rank)
                    and stream in (None, line.stream)
                    and pattern.search(line.text)
                ):
                    yield line

        def lines() -> Iterator[LogLine]:
            yield from read() if tail is None else deque(read(), maxlen=tail)
            if follow:
                yield from history.followed(read, lambda: self._current(records.load(job_id)).ended)

        return lines()

    def _current(self, record: Record) -> Record:
        """A detached job whose background process has died, as in a reboot, gets a new one."""
        if record.detached and _is_abandoned(record):
            with suppress(InvalidJob):  # its secrets are out of our reach; it can still be read and stopped
                background.detach(record, self._context)
        return record


def _is_abandoned(record: Record) -> bool:
    """A flow that composes the tasks itself holds no lock between two of them."""
    if record.cleaned or record.is_watched() or (not record.detached and owners.is_alive(record.owner)):
        return False
    return not records.load(record.id).cleaned
