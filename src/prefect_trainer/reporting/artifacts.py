"""A job's artifacts on its flow run. Each is created once and then updated, and none can fail the job."""

from __future__ import annotations

import contextvars
import hashlib
import json
import re
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import lru_cache, partial
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.runtime import flow_run

from prefect_trainer.reporting import markdown, series, summary
from prefect_trainer.reporting.pace import Pace
from prefect_trainer.spec.result import ENDED, JobResult
from prefect_trainer.storage import history, records


class TooSlow(Exception):
    pass


def key_of(name: str) -> str:
    """Jobs of one name share it, so that the UI shows them as a history."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    key = re.sub(r"[^a-z0-9]+", "-", plain).strip("-")
    if key and len(key) <= 80 and name.isascii():
        return key
    return f"{key[:80] or 'job'}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


class Board:
    """One job's artifacts on one flow run. Any thread may write to it."""

    def __init__(self, run_id: str | None, job_id: str, name: str) -> None:
        self.pace = Pace()
        self._run_id, self._job_id, self._key = run_id and UUID(run_id), job_id, key_of(name)
        self._ids: dict[str, UUID] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def show_progress(self, status: str = "running") -> None:
        if (share := self.pace.share) is not None:
            told = self.pace.describe() if status == "running" else f"{status} · {self.pace.describe(running=False)}"
            self._put("progress", "progress", 100.0 if status == "succeeded" else round(share * 100, 1), told)

    def show_summary(self, result: JobResult) -> None:
        record = records.find(result.id)
        curves = series.collect(history.reports(record.files)) if record else {}
        self._put("summary", "markdown", summary.summary(result, record, curves), f"{result.id}: {result.status}")

    def show_nodes(self, result: JobResult) -> None:
        if rows := summary.node_rows(result):
            self._put("nodes", "table", json.dumps(rows), f"{result.id}: attempts and nodes")

    def _put(self, part: str, kind: str, data: str | float, description: str) -> None:
        client, description = get_client(sync_client=True), markdown.text(description)
        with self._locks[part]:
            record = records.find(self._job_id) if part in self._ids else None
            if record and record.ended and not _CLOSING.get():
                return  # a live update that was held up must not overwrite the last word
            if part in self._ids:
                # Not `update_artifact`, which would repeat all of the data in an event.
                body = {"data": data, "description": description}
                client.request("PATCH", "/artifacts/{id}", json=body, path_params={"id": self._ids[part]})
            else:
                artifact = ArtifactCreate(
                    key=f"{self._key}-{part}", type=kind, data=data, description=description, flow_run_id=self._run_id
                )
                self._ids[part] = client.create_artifact(artifact).id


_CLOSING = contextvars.ContextVar("closing", default=False)
_board = lru_cache(maxsize=256)(Board)


def board(job_id: str, name: str) -> Board:
    return _board(flow_run.id, job_id, name)


def record(result: JobResult, patience: float | None = None) -> None:
    """Write all of a job's artifacts at once. Raises what the API raises, or `TooSlow` after `patience`."""
    target = board(result.id, result.name)
    status = result.status if result.status in ENDED else "running"
    writes = (
        partial(target.show_summary, result),
        partial(target.show_nodes, result),
        partial(target.show_progress, status),
    )
    done, pending = wait([_closing(write) for write in writes], patience)
    if pending:
        raise TooSlow
    for write in done:
        write.result()


def _closing(write: Callable[[], None]) -> Future[None]:
    """On a daemon thread: the client's own retries must not hold up a process that is being ended."""
    future: Future[None] = Future()

    def work() -> None:
        _CLOSING.set(True)
        try:
            write()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return future
