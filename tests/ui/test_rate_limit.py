"""What many jobs of one process ask of Prefect's API."""

import threading
import time
import uuid
from contextlib import ExitStack

import httpx
import pytest
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.states import Cancelling

from prefect_trainer.reporting import live, polling
from prefect_trainer.reporting.stop_requests import Lineage
from support.waiting import until


@pytest.fixture
def twenty(prefect_server, monkeypatch):
    """Twenty flow runs that are watched, each with the event that says that it was cancelled."""
    from prefect import flow

    monkeypatch.setattr(polling, "_poller", polling._Poller())
    with ExitStack() as stack, get_client(sync_client=True) as api:
        runs = [api.create_flow_run(flow(name=uuid.uuid4().hex)(lambda: None)).id for _ in range(20)]
        yield {run: stack.enter_context(polling.watching_for_cancel(Lineage([str(run)], time.time()))) for run in runs}


def test_one_request_asks_after_every_job_and_only_the_cancelled_one_is_told(twenty, monkeypatch):
    asked, read = [], SyncPrefectClient.read_flow_runs

    def counted(client, *, flow_run_filter):
        asked.append((threading.current_thread(), len(flow_run_filter.id.any_)))
        return read(client, flow_run_filter=flow_run_filter)

    monkeypatch.setattr(SyncPrefectClient, "read_flow_runs", counted)
    cancelled = list(twenty)[7]
    get_client(sync_client=True).set_flow_run_state(cancelled, Cancelling(), force=True)
    until(twenty[cancelled].is_set)
    assert [run for run, event in twenty.items() if event.is_set()] == [cancelled]
    assert {count for _, count in asked} == {20} and len({thread for thread, _ in asked}) == 1


@pytest.mark.parametrize("runs", [1, 2])
def test_twenty_jobs_plan_fewer_than_200_requests_a_minute(twenty, runs):
    """Prefect's own worker sends logs every 2 s. A subflow's artifacts are on two runs."""
    pause = polling.paced(live.PROGRESS_EVERY, runs)
    polls, logs = 60 / polling.POLL_EVERY, 60 / 2
    assert polls + logs + 20 * runs * (60 / pause + 60 / max(live.SUMMARY_EVERY, 5 * pause)) < 200


def test_a_429_slows_everything_that_is_repeated(twenty, monkeypatch):
    def refuse(*_, **__):
        raise httpx.HTTPStatusError("", request=httpx.Request("POST", "/"), response=httpx.Response(429))

    usual = polling.paced(live.PROGRESS_EVERY)
    monkeypatch.setattr(SyncPrefectClient, "read_flow_runs", refuse)
    until(lambda: polling.paced(live.PROGRESS_EVERY) >= 2 * usual)
