"""Prefect's retries, of a task or of a flow, go on with the job that the last try had."""

import pytest
from prefect import flow, task
from prefect.runtime import flow_run

from prefect_trainer import InvalidJob, LeftRunning, TrainerError, tasks, train
from prefect_trainer.lifecycle.cleanup import superseded
from prefect_trainer.lifecycle.run import launch, loop
from prefect_trainer.lifecycle.run.identity import Caller
from prefect_trainer.lifecycle.run.prepare import prepare
from prefect_trainer.lifecycle.session import Context
from prefect_trainer.spec.runtime import CatalogSettings
from prefect_trainer.state import records
from prefect_trainer.state.records import Origin
from support.launchers import assert_counted_once, counter, elsewhere, release
from support.runs import IndexInMemory, Run
from support.waiting import until

pytestmark = pytest.mark.on("process")

FAILS_ONCE = """
import os, sys
from prefect_trainer import node
print("from", node.latest_checkpoint() and node.latest_checkpoint().name[:13], *sys.argv[1:])
with node.checkpoint(4):
    pass
sys.exit(os.environ["TRAINER_ATTEMPT"] == "1")
"""


def fails_once(site, **fields):
    return site.job(script="once.py", files={"once.py": FAILS_ONCE}, **fields)


def test_a_tasks_retry_goes_on_from_the_checkpoint(site, prefect_server):
    trained = task(lambda: train(fails_once(site), site.backend), retries=1)
    result = flow(lambda: trained())()
    assert site.lines(result.id, attempt=2) == ["from step-00000004"]


def test_with_a_key_a_flows_retry_goes_on_in_the_same_output_whatever_differs(site, prefect_server, tmp_path):
    @flow(retries=1)
    def pipeline():
        count = flow_run.run_count
        backend = site.backend.model_copy(update={"output_root": str(tmp_path / f"root-{count}")})
        return train(fails_once(site, key="model", name=f"try {count}", args=[count], nodes=count), backend)

    result = pipeline()
    assert site.lines(result.id, attempt=2) == ["from step-00000004 2"] * 2
    assert (result.output.startswith(str(tmp_path / "root-1")), (tmp_path / "root-2").exists()) == (True, False)
    assert [text for text in result.warnings if "keeps its output" in text]


def test_a_retry_that_makes_another_job_stops_the_old_one_but_not_one_of_another_name(
    site, prefect_server, monkeypatch
):
    monkeypatch.setattr(superseded, "TIME_TO_TAKE", 0)
    started = []

    def start(**fields):
        handle = tasks.prepare_job(counter(site, nodes=1, **fields), site.backend)
        started.append(tasks.launch_nodes(handle, site.backend).id)
        until(lambda: site.running(handle.id))

    @flow(retries=1)
    def pipeline():
        start(env={"TRY": flow_run.run_count})
        if flow_run.run_count == 1:
            start(name="other")
            start(key="its own")
            raise RuntimeError("the first try")
        until(lambda: f"`resume: {started[0]}`" in Run(flow_run.id).log())

    pipeline()
    old, *spared = started
    assert (site.client().get(old).status, site.leftovers(old)) == ("cancelled", [])
    assert all(site.running(job_id) for job_id in spared)
    for job_id in spared:
        site.client().stop(job_id)


def watched_to_its_end(site, job_id):
    return loop.run_attempts(job_id, loop.plain_steps(job_id, Context(site.backend)))


def tries(site):
    """A function that prepares a job in the next try of one flow run."""
    index, counts = IndexInMemory(), iter(range(1, 9))

    def prepared(job):
        caller = Caller(Origin(workspace="w", lineage=[("root", next(counts))]), index)
        return prepare(job, CatalogSettings(), Context(site.backend), caller).id

    return prepared


@pytest.mark.on("docker")
def test_a_retry_from_an_empty_home_attaches_or_leaves_the_job_running(site, tmp_path):
    site.backend = site.backend.model_copy(update={"output_root": None})
    prepared, job = tries(site), counter(site)
    job_id = prepared(job)
    launch.create_network(job_id, Context(site.backend))
    launch.launch_nodes(job_id, Context(site.backend))
    nodes = until(lambda: len(found := site.running(job_id)) == 2 and found)
    copy = records.load(job_id).folder / records.COPY
    with elsewhere(tmp_path / "second"):
        hidden = copy.rename(tmp_path / "hidden")
        with pytest.raises(LeftRunning, match="output_root"):
            prepared(job)
        hidden.rename(copy)
        assert (prepared(job), site.running(job_id)) == (job_id, nodes)
        release(site, job_id)
        result = watched_to_its_end(site, job_id)
        assert (result.status, len(result.attempts)) == ("succeeded", 1)
        assert_counted_once(site, job_id)
    records.forget(job_id)


@pytest.mark.parametrize(("timeout", "left"), [("3h", 3 * 3600), (None, None)])
def test_a_suspended_jobs_deadline_follows_its_edited_timeout(site, timeout, left):
    prepared = tries(site)
    job_id = prepared(counter(site, nodes=1, timeout="1h"))
    launch.launch_nodes(job_id, Context(site.backend))
    site.client().stop(job_id)
    record = records.load(job_id)
    record.suspended_at = record.watch.deadline - 3600
    record.save()
    assert prepared(counter(site, nodes=1, timeout=timeout)) == job_id
    deadline = records.load(job_id).watch.deadline
    assert (deadline and deadline - records.now().timestamp()) == (left and pytest.approx(left, abs=600))
    site.client().stop(job_id)


def test_a_job_that_was_still_queued_runs_with_the_fields_of_the_retry(site):
    prepared = tries(site)
    job_id = prepared(site.job(command=["echo", "old"], key="k"))
    assert prepared(site.job(command=["echo", "new"], key="k", nodes=2)) == job_id
    watched_to_its_end(site, job_id)
    assert site.lines(job_id) == ["new", "new"]


def test_a_job_that_never_ran_takes_a_corrected_output_root(site, tmp_path):
    prepared = tries(site)
    site.client().stop(job_id := prepared(site.job(command=["true"])))
    site.backend = site.backend.model_copy(update={"output_root": str(tmp_path / "corrected")})
    assert watched_to_its_end(site, prepared(site.job(command=["true"]))).output.startswith(str(tmp_path / "corrected"))
    assert [job.id for job in site.own_jobs()] == [job_id]


def test_a_failed_job_goes_on_from_an_empty_home_if_its_default_output_is_in_reach(site, tmp_path):
    site.backend = site.backend.model_copy(update={"output_root": None})
    prepared = tries(site)
    assert watched_to_its_end(site, job_id := prepared(fails_once(site))).status == "failed"
    with elsewhere(tmp_path / "second"):
        assert watched_to_its_end(site, prepared(fails_once(site))).status == "succeeded"
        assert site.lines(job_id, attempt=2) == ["from step-00000004"]


def test_a_job_that_had_shrunk_goes_on_when_its_run_is_retried(site):
    prepared, job = tries(site), counter(site, nodes=2, min_nodes=1)
    record = records.load(prepared(job))
    record.plan = record.plan.with_nodes(1)
    record.save()
    launch.launch_nodes(record.id, Context(site.backend))
    site.client().stop(record.id)
    release(site, prepared(job))
    result = watched_to_its_end(site, record.id)
    assert (result.status, len(result.attempts[-1].nodes)) == ("succeeded", 2)


@pytest.mark.parametrize(
    ("fields", "backend", "error"),
    [
        ({"nodes": 0}, "process", InvalidJob),
        ({"script": "absent.py"}, "process", InvalidJob),
        ({}, "gone", TrainerError),
    ],
)
def test_a_run_that_fails_before_any_node_starts_emits_one_failed_event(site, prefect_server, fields, backend, error):
    state = train({"script": __file__} | fields, backend, return_state=True)
    with pytest.raises(error) as raised:
        state.result()
    run = Run.of(state)
    (event,) = until(lambda: [each for each in run.events("not-prepared") if str(run.id) in str(each["related"])])
    assert (event["event"], event["payload"]["kind"]) == ("prefect-trainer.job.failed", "setup")
    assert str(raised.value) in event["payload"]["message"]
