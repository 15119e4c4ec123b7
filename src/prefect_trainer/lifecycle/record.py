"""What has happened to a job. The engine's labels say what is running; this says the rest."""

from __future__ import annotations

import json
import re
import time
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from prefect_trainer.local.home import home, is_locked, write_whole
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.backends import BackendSettings, settings_of
from prefect_trainer.spec.errors import JobNotFound, TrainerError
from prefect_trainer.spec.labels import Label
from prefect_trainer.spec.result import ENDED, Attempt, JobHandle, JobResult, Status
from prefect_trainer.supervision.state import WatchState

FORMAT = 1
RECORD = "record.json"
_PLACE = ("engine", "host", "kubeconfig", "context", "namespace")


def now() -> datetime:
    return datetime.now(timezone.utc)


class Origin(BaseModel):
    """The flow run that started a job. `lineage` is each run's id and run count, from the root down to it."""

    workspace: str
    lineage: list[tuple[str, int]]

    @property
    def root(self) -> str:
        return self.lineage[0][0]


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: Literal[1] = 1
    plan: Plan
    backend_kind: str
    backend: dict[str, Any]  # without its secrets
    origin: Origin | None = None
    detached: bool = False
    owner: str = ""
    created_at: datetime = Field(default_factory=now)

    status: Status = "queued"
    attempts: list[Attempt] = []
    launched: bool = False  # every node of the last attempt was started
    cleaned: bool = False
    kept: bool = False  # its nodes were left for inspection
    spent: dict[str, int] = {}
    retry_at: float | None = None
    watch: WatchState = WatchState()
    values: list[Any] = []
    images: dict[str, str] = {}
    memo: dict[str, Any] = {}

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
    def stop_file(self) -> Path:
        """A stop is asked for apart from the record, which only its watcher writes."""
        return self.plan.folder / "stop"

    @property
    def watcher_lock(self) -> Path:
        """Held for as long as one loop drives the job."""
        return self.plan.folder / "watcher.lock"

    @property
    def step_lock(self) -> Path:
        return self.plan.folder / "step.lock"

    def is_watched(self) -> bool:
        return is_locked(self.watcher_lock) or is_locked(self.step_lock)

    def settings(self, given: BackendSettings | None = None) -> BackendSettings:
        """The backend that the job was prepared for, with the secrets of the one given."""
        model = settings_of(self.backend_kind)
        hidden = {name: getattr(given, name) for name in model.secret_fields} if isinstance(given, model) else {}
        return model(**self.backend | hidden)

    def runs_on(self, settings: BackendSettings) -> bool:
        """`settings` are those of a connected engine."""
        theirs = settings.public()
        return self.backend_kind == settings.kind and all(self.backend.get(key) == theirs.get(key) for key in _PLACE)

    def labels(self) -> dict[str, str]:
        """Ours are always all there, or an image's own could show through."""
        return self.plan.job.labels | {
            Label.JOB: self.id,
            Label.FLOW_RUN: self.origin.root if self.origin else "",
            Label.WORKSPACE: self.origin.workspace if self.origin else "",
            Label.DETACHED: str(self.detached).lower(),
            Label.KEEP: self.plan.job.keep_nodes,
        }

    def handle(self) -> JobHandle:
        return JobHandle(id=self.id, name=self.plan.name, output=self.plan.output)

    def checkpoint_path(self, name: str | None) -> str | None:
        return name and f"{self.plan.output}/checkpoints/{name}"

    def result(self) -> JobResult:
        failure = self.attempts[-1].failure if self.attempts and (self.status == "failed" or self.retry_at) else None
        return JobResult(
            **self.handle().model_dump(),
            status="queued" if self.watch.queued and not self.ended else self.status,
            value=self.values[0] if self.values else None,
            values=self.values,
            metrics=self.watch.metrics,
            checkpoint=self.checkpoint_path(self.watch.checkpoint),
            failure=failure,
            retry_in=self.retry_at and max(0.0, round(self.retry_at - time.time(), 1)),
            attempts=self.attempts,
        )

    def text(self) -> str:
        # By way of json, as pydantic refuses text that is not valid Unicode, which a job can return.
        return json.dumps(self.model_dump(), default=str)

    def save(self, *, sync: bool = False) -> None:
        write_whole(self.plan.folder / RECORD, self.text(), sync=sync)

    def enter_in_index(self) -> None:
        write_whole(_index(self.id), json.dumps({"format": FORMAT, "folder": str(self.plan.folder)}))


def _index(job_id: str) -> Path:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", job_id):
        raise JobNotFound(f"{job_id!r} is not a job's id. See `prefect-trainer list`.")
    return home("jobs") / f"{job_id}.json"


def parse(text: str | bytes) -> Record:
    data = json.loads(text)
    if data["format"] > FORMAT:
        raise TrainerError(f"The job {data['plan']['id']} was stored by a newer prefect-trainer. Upgrade to open it.")
    return Record(**data)


def read(folder: Path) -> Record | None:
    try:
        return parse((folder / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None


def find(job_id: str) -> Record | None:
    """None also for a job whose output folder the user has removed."""
    try:
        return read(Path(json.loads(_index(job_id).read_bytes())["folder"]))
    except FileNotFoundError:
        return None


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
    _index(job_id).unlink(missing_ok=True)
