"""Asking Prefect about flow runs."""

from __future__ import annotations

import hashlib
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar
from urllib.parse import urlsplit
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from prefect_trainer.lifecycle.prune import RunState, Workspace
from prefect_trainer.storage.records import Origin

CANCEL_POLL = 3
API_PATIENCE = 600
_AWAY = (408, 429, 502, 503, 504)
T = TypeVar("T")


def workspace_id() -> str:
    """Tells our runs from those of another Prefect that shares the engine. It is a hash: a URL can hold a password."""
    settings = get_current_settings()
    place = (settings.api.url or str(settings.home)).rstrip("/").replace("//localhost", "//127.0.0.1")
    if urlsplit(place).hostname in (None, "127.0.0.1", "::1"):
        place += socket.gethostname()
    return hashlib.sha256(place.encode()).hexdigest()[:16]


def current_origin() -> Origin | None:
    context = FlowRunContext.get()
    if not context or not context.flow_run:
        return None
    runs = [context.flow_run]
    # A parent that has been deleted is no longer the root.
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        while runs[0].parent_task_run_id:
            parent = client.read_task_run(runs[0].parent_task_run_id).flow_run_id
            if parent is None:
                break
            runs.insert(0, client.read_flow_run(parent))
    return Origin(workspace=workspace_id(), lineage=[(str(run.id), run.run_count) for run in runs])


def current_workspace() -> Workspace:
    def run_state(run_id: str) -> RunState | None:
        try:
            with get_client(sync_client=True) as client:
                state = client.read_flow_run(UUID(run_id)).state
        except ObjectNotFound:
            return None
        return (
            RunState(state.timestamp.timestamp(), state.is_crashed()) if state and state.is_final() else RunState(None)
        )

    return Workspace(workspace_id(), run_state)


@contextmanager
def watching_for_cancel(origin: Origin | None) -> Iterator[threading.Event]:
    """Prefect sends no signal to a subflow or to a task on a thread, so we look at the runs' states ourselves."""
    cancelled, over = threading.Event(), threading.Event()

    def poll(client: SyncPrefectClient, runs: list[str]) -> None:
        while not over.wait(CANCEL_POLL):
            # An API that is away says nothing about the job. The client may also be closed under us, at the end.
            with suppress(httpx.HTTPError, ObjectNotFound, RuntimeError):
                states = (client.read_flow_run(UUID(run)).state for run in runs)
                if any(state and (state.is_cancelling() or state.is_cancelled()) for state in states):
                    cancelled.set()

    if origin:
        threading.Thread(
            target=poll, args=(get_client(sync_client=True), list(dict(origin.lineage))), daemon=True
        ).start()
    try:
        yield cancelled
    finally:
        over.set()


def patiently(work: Callable[[], T]) -> T:
    """Ride out an API that is away: a job must not fail only because Prefect is being restarted."""
    return Retrying(
        retry=retry_if_exception(_is_outage), stop=stop_after_delay(API_PATIENCE), wait=wait_fixed(1), reraise=True
    )(work)


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _AWAY
    return isinstance(error, httpx.HTTPError)
