"""The `train` flow and its tasks, against a real Prefect server."""

import time

import pytest
from prefect import flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter, LogFilter, TaskRunFilter
from prefect.states import Cancelling

from prefect_trainer import InvalidJob, JobFailed, node, tasks, train
from prefect_trainer.state import records
from support.runs import Run
from support.waiting import until

pytestmark = pytest.mark.usefixtures("prefect_server")


@pytest.fixture
def api():
    with get_client(sync_client=True) as client:
        yield client


def greet():
    import os

    print(f"hello from {os.environ['RANK']}")
    node.report(step=1, total=1, loss=0.5)
    return int(os.environ["RANK"])


def fail_once():
    import os

    if os.environ["TRAINER_ATTEMPT"] == "1":
        raise ValueError("first try")
    return "second try"


def wait_for_stop():
    print("ready")
    while not node.should_stop():
        time.sleep(0.05)
    print("saved")


@pytest.mark.everywhere
@pytest.mark.slow_on("docker")
def test_a_run_has_its_jobs_logs_result_and_summary(site, api):
    state = train(site.job(greet, nodes=2), site.backend, return_state=True)
    result, run = state.result(), {"any_": [state.state_details.flow_run_id]}
    assert (result.status, result.values, result.metrics) == ("succeeded", [0, 1], {"loss": 0.5})
    wanted = ("[node-0 rank 0] hello from 0", "[node-1 rank 1] hello from 1")

    def logs():
        return "\n".join(log.message for log in api.read_logs(LogFilter(flow_run_id=run)))

    until(lambda: all(line in logs() for line in wanted))
    artifacts = api.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id=run))
    assert any(artifact.type == "markdown" and result.id in artifact.data for artifact in artifacts)
    assert not site.leftovers(result.id)


def test_a_failed_job_raises_with_its_result_and_is_cleaned_up(site):
    with pytest.raises(JobFailed, match="ValueError: first try") as caught:
        train(site.job(fail_once), site.backend)
    assert caught.value.result.failure.kind == "error"
    assert not site.leftovers(caught.value.result.id)


@pytest.mark.on("process")
def test_each_attempt_is_a_task_run_of_its_own(site, api):
    state = train(site.job(fail_once, retries=1, retry_delay=0), site.backend, return_state=True)
    assert state.result().value == "second try"

    def waits():
        runs = api.read_task_runs(
            task_run_filter=TaskRunFilter(flow_run_id={"any_": [state.state_details.flow_run_id]})
        )
        return [run for run in runs if run.task_key.startswith("wait_for_job")]

    until(lambda: sorted(run.state_name for run in waits()) == ["Completed", "Failed"])


@pytest.mark.on("process")
def test_bad_input_raises_invalid_job_from_the_flow(site):
    with pytest.raises(InvalidJob, match="Did you mean 'nodes'"):
        train({"script": "train.py", "node": 2})
    with pytest.raises(InvalidJob, match="backend: a dict is not a backend"):
        train({"command": ["true"]}, {"engine": "docker"})
    assert not records.all_records()
    run = Run.of(train({"script": "trian.py"}, return_state=True))
    until(lambda: sum("Finished in state Failed" in text for text in run.records()) == 2)
    assert run.log().count("trian.py does not exist") == 1
    assert "trian.py does not exist" in run.read().state.message


def test_tasks_compose_and_each_is_safe_to_run_twice(site):
    @flow(persist_result=True)
    def composed():
        handle, again = (tasks.prepare_job(site.job(greet, nodes=2), site.backend) for _ in range(2))
        assert handle == again
        for step in (tasks.create_network, tasks.launch_nodes):
            assert step(step(handle, site.backend), site.backend) == handle
        result, again = (tasks.wait_for_job(handle, site.backend) for _ in range(2))
        assert result == again
        for _ in range(2):
            tasks.record_artifacts(result)
            tasks.clean_up(handle, site.backend)
        return result

    result = composed()
    assert (result.values, len(result.attempts)) == ([0, 1], 1)
    assert sorted(site.lines(result.id)) == ["hello from 0", "hello from 1"]
    assert not site.leftovers(result.id)


@pytest.mark.on("process")
def test_one_attempts_failure_is_a_result_that_says_when_to_retry(site):
    @flow
    def composed():
        handle = tasks.launch_nodes(tasks.prepare_job(site.job(fail_once, retries=1, retry_delay="1h"), site.backend))
        result = tasks.wait_for_job(handle)
        tasks.clean_up(handle)
        return result

    result = composed()
    assert (result.status, result.failure.kind) == ("failed", "error")
    assert 3000 < result.retry_in <= 3600
    assert site.client().get(result.id).status == "failed"


@pytest.mark.on("process")
@pytest.mark.slow
def test_a_retried_parent_gets_its_succeeded_jobs_back_and_its_failed_one_goes_on(site, api):
    seen = []

    @flow(retries=1)
    def parent():
        seen.append([train(site.job(greet), site.backend).id for _ in range(2)])
        return train(site.job(fail_once), site.backend)

    result = parent()
    assert seen[0] == seen[1]
    assert len(set(seen[0])) == 2
    assert [len(site.client().get(job_id).attempts) for job_id in seen[0]] == [1, 1]
    assert (result.value, len(result.attempts)) == ("second try", 2)
    wanted = ArtifactFilter(flow_run_id={"any_": [result.flow_run]}, type={"any_": ["markdown"]})
    summaries = [each.data for each in api.read_artifacts(artifact_filter=wanted) if result.id in each.data]
    assert [" succeeded" in text for text in summaries] == [True]


@pytest.mark.on("process")
@pytest.mark.slow
def test_a_retried_flow_below_the_root_finds_its_own_job_and_not_its_siblings(site):
    seen = []

    @flow(retries=1)
    def middle(fails):
        seen.append(train(site.job(greet), site.backend).id)
        assert not (fails and len(seen) == 2)

    @flow
    def root():
        middle(fails=False)
        middle(fails=True)

    root()
    assert seen[0] != seen[1] == seen[2]


@pytest.mark.slow_on("docker")
def test_cancelling_only_the_subflow_stops_its_job(site, api):
    from prefect_trainer.local.waiting import in_background

    def cancel():
        record = until(records.all_records)[0]
        site.wait_for_line(record.id, "ready")
        api.set_flow_run_state(record.origin.lineage[-1][0], Cancelling())
        return record.origin.lineage[-1][0]

    @flow
    def parent():
        with pytest.raises(JobFailed) as caught:
            train(site.job(wait_for_stop), site.backend)
        return caught.value.result

    cancelled = in_background(cancel)
    result = parent()
    assert result.status == "cancelled"
    assert site.lines(result.id) == ["ready", "saved"]
    assert api.read_flow_run(cancelled.result()).state.is_cancelled()
    assert not site.leftovers(result.id)


@pytest.mark.on("process")
def test_prefects_own_time_limit_cleans_up_too(site):
    from prefect.flow_engine import FlowRunTimeoutError

    with pytest.raises(FlowRunTimeoutError):
        train.with_options(timeout_seconds=5)(site.job(wait_for_stop), site.backend)
    (result,) = site.own_jobs()
    assert result.status == "cancelled"
    assert not site.leftovers(result.id)
