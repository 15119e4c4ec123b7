"""What has happened to a job. The engine's labels say what is running; this says the rest.

The record is `jobs/ID.json` in our home, so that it does not share the fate of the output folder. A copy lies with the
job's logs, which is how other users of that folder know of the job.
"""

from __future__ import annotations

import json
import re
import shutil
import time
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from prefect_trainer.local.home import home, write_whole
from prefect_trainer.local.locks import is_locked
from prefect_trainer.node.bootstrap.workdir import OUR_FOLDER
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import JobNotFound, TrainerError
from prefect_trainer.spec.labels import Label
from prefect_trainer.spec.result import ENDED, Attempt, JobHandle, JobResult, Status
from prefect_trainer.storage import format_1
from prefect_trainer.storage.places import Place
from prefect_trainer.storage.progress import WatchState

FORMAT = 2
COPY = "record.json"


def now() -> datetime:
    return datetime.now(timezone.utc)


class Origin(BaseModel):
    """The flow run that started a job. `lineage` is each run's id and run count, from the root down to it."""

    workspace: str
    lineage: list[tuple[str, int]]

    @property
    def root(self) -> str:
        return self.lineage[0][0]


class Handle(BaseModel):
    """What an engine needs to find an attempt's nodes again. With no attempt, it stands for whichever the job has."""

    job: str
    attempt: int | None = None
    ids: dict[str, str] = {}  # the engine's own names for what it made, where labels are not enough


class Record(BaseModel):
    format: Literal[2] = 2
    plan: Plan
    place: Place
    control: Path  # the folder of its locks and its stop file
    backend_kind: str
    backend: dict[str, Any]  # without its secrets
    origin: Origin | None = None
    detached: bool = False
    owner: str = ""
    created_at: datetime = Field(default_factory=now)

    status: Status = "queued"
    attempts: list[Attempt] = []
    handle: Handle | None = None  # once every node of the last attempt was started
    cleaned: bool = False
    kept: bool = False  # its nodes were left for inspection
    spent: dict[str, int] = {}
    retry_at: float | None = None
    watch: WatchState = WatchState()
    values: list[Any] = []
    images: dict[str, str] = {}  # name to digest
    image_ids: dict[str, str] = {}  # name to the engine's id, which later attempts use even if the name has moved

    @property
    def id(self) -> str:
        return self.plan.id

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @property
    def live_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and not self.attempts[-1].ended_at else None

    @property
    def is_running(self) -> bool:
        """Whether an attempt is live, and all of its nodes were started."""
        return bool(self.live_attempt and self.handle)

    @property
    def folder(self) -> Path:
        """Holds the logs, metrics and events, and the copy of the record."""
        return self.place.root / OUR_FOLDER / self.id

    @property
    def stop_file(self) -> Path:
        """A stop is asked for apart from the record, which only its watcher writes."""
        return self.control / "stop"

    @property
    def watcher_lock(self) -> Path:
        """Held for as long as one loop drives the job."""
        return self.control / "watcher.lock"

    @property
    def step_lock(self) -> Path:
        return self.control / "step.lock"

    @property
    def saved_at(self) -> float:
        return max(path.stat().st_mtime for path in (_path(self.id), self.folder / COPY) if path.exists())

    def is_watched(self) -> bool:
        return is_locked(self.watcher_lock) or is_locked(self.step_lock)

    def labels(self) -> dict[str, str]:
        """The job's labels and ours. Ours are always all there, or an image's own could show through."""
        return self.plan.job.labels | {
            Label.JOB: self.id,
            Label.FLOW_RUN: self.origin.root if self.origin else "",
            Label.WORKSPACE: self.origin.workspace if self.origin else "",
            Label.DETACHED: str(self.detached).lower(),
            Label.KEEP: self.plan.job.keep_nodes,
        }

    def job_handle(self) -> JobHandle:
        return JobHandle(id=self.id, name=self.plan.name, output=self.place.output)

    def result(self) -> JobResult:
        failure = self.attempts[-1].failure if self.attempts and (self.status == "failed" or self.retry_at) else None
        return JobResult(
            **self.job_handle().model_dump(),
            status="queued" if self.watch.queued and not self.ended else self.status,
            value=self.values[0] if self.values else None,
            values=self.values,
            metrics=self.watch.metrics,
            checkpoint=self.place.checkpoint(self.watch.checkpoint),
            failure=failure,
            retry_in=max(0.0, round(self.retry_at - time.time(), 1)) if self.retry_at else None,
            attempts=self.attempts,
        )

    def text(self) -> str:
        # By way of json, as pydantic refuses text that is not valid Unicode, which a job can return.
        # A release of format 1 looks for `folder` here, and there finds that the job is newer than itself.
        return json.dumps(self.model_dump() | {"folder": self.folder}, default=str)

    def save(self) -> None:
        write_whole(_path(self.id), self.text())

    def commit(self) -> None:
        """Save it so that it outlasts this machine's crash, and renew the copy."""
        text = self.text()
        self.control.mkdir(exist_ok=True)
        write_whole(self.folder / COPY, text)
        write_whole(_path(self.id), text, sync=True)


def control_folder(job_id: str) -> Path:
    return _path(job_id).with_suffix("")


def _path(job_id: str) -> Path:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", job_id):
        raise JobNotFound(f"{job_id!r} is not a job's id. See `prefect-trainer list`.")
    return home("jobs") / f"{job_id}.json"


def parse(text: str | bytes) -> Record | None:
    """None for a job of format 1 whose output folder, and so whose record, the user has removed."""
    data = json.loads(text)
    if data["format"] > FORMAT:
        raise TrainerError(f"The job {data['plan']['id']} was stored by a newer prefect-trainer. Upgrade to open it.")
    if "plan" not in data:  # in format 1, our home only pointed to the record
        return read_copy(Path(data["folder"]))
    return Record(**(format_1.migrate(data) if data["format"] == 1 else data))


def _read(path: Path) -> Record | None:
    try:
        return parse(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_copy(folder: Path) -> Record | None:
    return _read(folder / COPY)


def find(job_id: str) -> Record | None:
    return _read(_path(job_id))


def load(job_id: str) -> Record:
    record = find(job_id)
    if record is None:
        raise JobNotFound(f"There is no job {job_id!r}. See `prefect-trainer list`.")
    return record


def all_records() -> list[Record]:
    """Oldest first."""
    found = []
    for path in home("jobs").glob("*.json"):
        with suppress(TrainerError):
            found.append(find(path.stem))
    return sorted(filter(None, found), key=lambda record: record.created_at)


def forget(job_id: str) -> None:
    _path(job_id).unlink(missing_ok=True)
    shutil.rmtree(control_folder(job_id), ignore_errors=True)
