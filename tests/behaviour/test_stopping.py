"""Every way of stopping gives the job its grace period, and then removes it."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from prefect.client.orchestration import get_client
from prefect.states import Cancelling

from prefect_trainer.state import records
from support import launchers
from support.launchers import counter, counting, program, running
from support.runs import Run
from support.waiting import until


def assert_saved_and_gone(site, job_id, status="cancelled"):
    until(lambda: records.load(job_id).cleaned, what="the clean-up")
    result = site.client().get(job_id)
    assert (result.status, len(result.attempts)) == (status, 1)
    folder = site.output(result) / "checkpoints" / Path(result.checkpoint).name
    assert [(folder / rank).read_text() for rank in "01"] == ["saved", "saved"]
    assert not site.leftovers(job_id)


@pytest.mark.everywhere
def test_a_detached_job_saves_when_it_is_stopped(site):
    site.client().submit(counter(site, time_to_save=1))
    job_id = counting(site)
    assert site.client().stop(job_id).status == "cancelled"
    assert_saved_and_gone(site, job_id)


@pytest.mark.slow_on("docker")
@pytest.mark.long
def test_a_job_saves_at_its_timeout(site):
    job_id = site.client().submit(counter(site, timeout=25 if site.name == "kubernetes" else 12))
    assert site.client().wait(job_id).failure.kind == "timeout"
    assert_saved_and_gone(site, job_id, "failed")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow_on("docker")
def test_a_signal_to_a_clients_process_lets_the_job_save(site, number):
    with running(program(site, counter(site, time_to_save=1), "Client(backend).run(job)")) as launcher:
        job_id = counting(site)
        os.killpg(launcher.pid, number)
        assert launcher.wait() in (-number, 128 + number)
    assert records.load(job_id).cleaned
    assert_saved_and_gone(site, job_id)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.on("docker")
def test_a_signal_to_a_flows_process_lets_the_job_save(site, prefect_server, number):
    body = "from prefect_trainer import train\ntrain(job, backend)"
    with running(program(site, counter(site, time_to_save=1), body)) as launcher:
        job_id = counting(site)
        os.killpg(launcher.pid, number)
        assert launcher.wait()
    assert records.load(job_id).cleaned
    assert_saved_and_gone(site, job_id)


@pytest.mark.on("process")
def test_a_second_ctrl_c_does_not_wait_for_the_grace_period(site):
    job = counter(site, time_to_save=600, grace_period="1h")
    with running(program(site, job, "Client(backend).run(job)")) as launcher:
        job_id = counting(site)
        launcher.send_signal(signal.SIGINT)
        until(lambda: all(node.stopping for node in records.load(job_id).watch.nodes.values()))
        launcher.send_signal(signal.SIGINT)
        launcher.wait()
    assert site.client().get(job_id).status == "cancelled"
    assert not site.leftovers(job_id)


@pytest.mark.parametrize("time_to_save", [1, pytest.param(45, marks=pytest.mark.slow)])
@pytest.mark.on("docker")
def test_cancelling_a_deployments_run_gives_the_whole_grace_period(site, prefect_server, time_to_save):
    job = counter(site, time_to_save, grace_period=60).model_dump(mode="json", exclude_unset=True)
    run_id = launchers.deploy("train", "prefect_trainer.flows:train", job=job, backend=launchers.saved_backend(site))
    with launchers.executing(run_id) as runner, get_client(sync_client=True) as api:
        job_id = counting(site)
        api.set_flow_run_state(run_id, Cancelling())
        runner.wait()
        assert api.read_flow_run(run_id).state.is_cancelled()
    assert_saved_and_gone(site, job_id)
    run, checkpoint = Run(run_id), site.client().get(job_id).checkpoint
    until(lambda: " was cancelled" in (text := run.artifacts()["summary"].data) and checkpoint in text)
    until(lambda: "prefect-trainer.job.cancelled" in [event["event"] for event in run.events(job_id)])
    until(lambda: "Cancelled" in run.task_states().values())
    assert "Crashed" not in run.task_states().values()
    assert not re.search("Crash|exited with status code: 1", run.log())


@pytest.mark.parametrize("time_to_save", [2, pytest.param(35, marks=pytest.mark.slow)])
@pytest.mark.on("process")
def test_a_scripts_own_sigterm_handler_gets_its_time_under_torchrun(site, time_to_save):
    def fit():
        def save(*_):
            time.sleep(time_to_save)
            print("saved")
            os._exit(0)

        signal.signal(signal.SIGTERM, save)
        print("ready")
        time.sleep(600)

    job_id, done = site.start(fit, torch=True, grace_period=60)
    site.wait_for_line(job_id, "ready")
    site.client().stop(job_id)
    assert (done.result().status, site.lines(job_id, rank=0)) == ("cancelled", ["ready", "saved"])


def test_a_program_behind_a_shell_gets_the_signal_and_its_time(site):
    inner = (
        "import signal, time\ndef save(*_): time.sleep(1); print('saved'); raise SystemExit\n"
        "signal.signal(signal.SIGTERM, save); print('ready'); time.sleep(600)"
    )
    job_id, _ = site.start(command=["sh", "-c", "python3 inner.py; true"], files={"inner.py": inner})
    site.wait_for_line(job_id, "ready")
    site.client().stop(job_id)
    assert site.lines(job_id)[-1] == "saved"


@pytest.mark.on("process")
def test_a_rank_that_does_not_poll_is_spared_while_one_that_does_saves(site):
    def fit():
        from prefect_trainer import node

        while not (node.should_stop() if os.environ["RANK"] == "0" else os.path.exists("told")):
            print("ready")
            time.sleep(0.1)
        time.sleep(0.5)
        Path("told").touch()
        print("left")

    job_id, _ = site.start(fit, nodes=2)
    for number in range(2):
        site.wait_for_line(job_id, "ready", 3, node=number)
    site.client().stop(job_id)
    assert site.lines(job_id, regex="left") == ["left", "left"]


def test_a_job_that_ignores_the_stop_is_killed_when_its_grace_period_ends(site):
    site.client().submit(counter(site, time_to_save=600, grace_period=1))
    result = site.client().stop(counting(site))
    assert (result.status, result.checkpoint) == ("cancelled", None)


@pytest.mark.slow_on("docker")
def test_a_job_stopped_at_any_moment_of_its_launch_leaves_nothing(site):
    for moment in (lambda record: True, lambda record: record.attempts, lambda record: record.handle):
        job_id, done = site.start(lambda: time.sleep(600), nodes=3, grace_period="1h")
        until(lambda: moment(records.load(job_id)))  # noqa: B023
        assert site.client().stop(job_id).status == done.result().status == "cancelled"
        assert not site.leftovers(job_id)


@pytest.mark.on("process")
def test_a_job_can_be_stopped_while_it_waits_to_be_retried(site):
    job_id, done = site.start(lambda: 1 / 0, retries=1, retry_delay="1h")
    waiting = until(lambda: site.client().get(job_id).retry_in and site.client().get(job_id))
    assert (waiting.status, waiting.failure.kind) == ("running", "error")
    assert site.client().stop(job_id).status == done.result().status == "cancelled"
