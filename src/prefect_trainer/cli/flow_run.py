"""Running the `train` flow for someone at a command line."""

from __future__ import annotations

import logging
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
from prefect.client.orchestration import get_client
from prefect.exceptions import TerminationSignal
from prefect.settings import PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS, get_current_settings, temporary_settings

from prefect_trainer.flows import train
from prefect_trainer.reporting.observer import Audience, watched_by
from prefect_trainer.spec.errors import JobFailed, TrainerError
from prefect_trainer.spec.job import Job
from prefect_trainer.state import records
from prefect_trainer.supervision.observer import Observer

SERVER_START = 180  # a temporary server's first start can take longer than Prefect's default of 20 seconds


def run_flow(job: Job, backend: str | None, catalog: str | None, terminal: Observer) -> tuple[str, bool]:
    """Run the `train` flow. Return the job's id, however it ended, and whether we were interrupted."""
    for handler in logging.getLogger().handlers:
        handler.addFilter(_is_news)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_reach_prefect).result()
    audience = Audience(terminal)
    try:
        with watched_by(audience):
            return train(job, backend, catalog).id, False
    except JobFailed as error:
        return error.result.id, False
    except (KeyboardInterrupt, TerminationSignal):
        if audience.job_id is None:
            raise KeyboardInterrupt from None
        return audience.job_id, True
    except httpx.HTTPError as error:
        if audience.job_id is None or not records.load(audience.job_id).ended:
            raise
        terminal.note(logging.WARNING, f"Prefect could not be told how the run ended: {error}")
        return audience.job_id, False


def _is_news(record: logging.LogRecord) -> bool:
    """Filter Prefect's log down to its link to the run and its own warnings and errors.

    The terminal is told about the job directly.
    """
    if record.module == "flow_engine" and str(record.msg).startswith("View at "):
        return True
    return record.levelno >= logging.WARNING and record.name not in ("prefect.flow_runs", "prefect.task_runs")


def _reach_prefect() -> None:
    # A temporary server inherits this thread's mask, and so outlives the Ctrl-C that goes to the whole process group.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        with temporary_settings(set_defaults={PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS: SERVER_START}):
            fault = get_client(sync_client=True).api_healthcheck()
    except (RuntimeError, ValueError) as error:
        fault = error
    if fault:
        url = get_current_settings().api.url
        where = f"Prefect's API at {httpx.URL(url).copy_with(userinfo=b'')}" if url else "A temporary Prefect server"
        raise TrainerError(
            f"{where} does not answer: {fault}\n"
            "Start it with `prefect server start`, correct PREFECT_API_URL, or use --detach, which needs no Prefect."
        )
