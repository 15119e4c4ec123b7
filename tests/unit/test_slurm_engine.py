"""The Slurm engine, batch script and nodes, all real, under stand-ins for Slurm's commands."""

import os
import sys

import pytest

from prefect_trainer import Client, InvalidJob, Job
from prefect_trainer.engines.slurm.settings import SlurmSettings
from support import fake_slurm
from support.waiting import until

WAITS_IN_THE_FIRST_ATTEMPT = 'echo ready; [ "$TRAINER_ATTEMPT" != 1 ] || sleep 300'


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_TRAINER_HOME", str(tmp_path / "home"))
    fake_slurm.install(folder := tmp_path / "slurm")
    yield folder
    for result in Client().list():
        Client().stop(result.id)
    assert {each["state"] for each in fake_slurm.allocations(folder)}.isdisjoint({"PENDING", "RUNNING"})


def client(slurm, **settings):
    setup, output_root = [f"PATH={slurm}{os.pathsep}$PATH"], str(slurm.with_name("shared"))
    return Client(SlurmSettings(setup=setup, python=sys.executable, output_root=output_root, **settings))


def job(script, **fields):
    return Job(runtime="plain", command=["sh", "-c", script], retry_delay=0, **fields)


def test_a_failed_rank_is_retried_in_its_allocation_and_a_lost_answer_submits_no_second_one(slurm):
    (slurm / "lose answers").touch()
    result = client(slurm).run(job('echo "in $SLURM_JOB_ID"; [ "$TRAINER_ATTEMPT" = 2 ]', retries=1))
    assert [attempt.failure and attempt.failure.kind for attempt in result.attempts] == ["error", None]
    assert [line.text for line in Client().logs(result.id)] == ["in 1", "in 1"]
    assert len(fake_slurm.allocations(slurm)) == 1


@pytest.mark.parametrize(("state", "status"), [("PREEMPTED", "succeeded"), ("CANCELLED", "cancelled")])
def test_a_preempted_job_goes_on_in_a_new_allocation_and_a_cancelled_one_does_not(slurm, state, status):
    job_id = client(slurm).submit(job(WAITS_IN_THE_FIRST_ATTEMPT))
    until(lambda: list(Client().logs(job_id)))
    fake_slurm.end(slurm, "1", state)
    result = Client().wait(job_id)
    assert result.status == status
    assert len(result.attempts) == len(fake_slurm.allocations(slurm)) == (2 if state == "PREEMPTED" else 1)


def test_a_waiting_job_is_queued_and_a_stop_cancels_its_allocation(slurm):
    job_id = client(slurm, options=["--begin=now+600"]).submit(job("true"))
    until(lambda: fake_slurm.allocations(slurm) and Client().get(job_id).status == "queued")
    assert Client().stop(job_id).status == "cancelled"
    assert [each["state"] for each in fake_slurm.allocations(slurm)] == ["CANCELLED"]


def test_what_slurm_refuses_is_refused_in_its_words_before_anything_starts(slurm):
    with pytest.raises(InvalidJob, match="invalid partition specified: none"):
        client(slurm, partition="none").run(job("true"))
    assert Client().list() == []
