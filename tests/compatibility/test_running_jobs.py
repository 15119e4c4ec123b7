"""Jobs that an earlier release has started, and left running through an upgrade. That release really runs here."""

import subprocess
from pathlib import Path

import pytest

from prefect_trainer import JobNotFound
from prefect_trainer.state import records
from support.launchers import counter, counting, release, running
from support.releases import source_of
from support.waiting import until

FIRST, LAST = "02975b1", "a385fef"
SETTINGS = {
    FIRST: "from prefect_trainer.spec.backends import settings_of",
    LAST: "from prefect_trainer.engines.registry import of_kind\nsettings_of = lambda kind: of_kind(kind).settings",
}


@pytest.fixture(scope="module", params=[LAST, pytest.param(FIRST, marks=pytest.mark.slow)])
def old_source(request, tmp_path_factory):
    try:
        return source_of(request.param, tmp_path_factory.mktemp("release") / request.param)
    except (subprocess.CalledProcessError, OSError):
        pytest.skip(f"this checkout's history lacks {request.param}")


def by_the_release(site, source, method, job):
    commit = source.parent.name
    if commit == FIRST and site.backend.kind in ("ssh", "slurm"):
        pytest.skip("the first release had no such backend")
    settings = site.backend.model_dump(mode="json", exclude_unset=True)
    program = (
        f"from prefect_trainer import Client\n{SETTINGS[commit]}\n"
        f"backend = settings_of({site.backend.kind!r})(**{settings!r})\n"
        f"Client(backend).{method}({job.model_dump(mode='json', exclude_unset=True)!r})"
    )
    return running("-c", program, env={"PYTHONPATH": str(source)})


def test_one_whose_watcher_lives_is_followed_stopped_resumed_from_and_deleted(site, old_source):
    with by_the_release(site, old_source, "submit", counter(site)) as launcher:
        assert launcher.wait() == 0
    job_id, client = counting(site), site.client()
    assert [(job.id, job.status) for job in site.own_jobs()] == [(job_id, "running")]
    stopped = client.stop(job_id)
    assert (stopped.status, site.leftovers(job_id)) == ("cancelled", [])
    resumed = site.run(command=["cat", "${TRAINER_CHECKPOINT}/1"], output=stopped.output, resume=True)
    assert (site.lines(resumed.id), resumed.attempts[0].resumed_from) == (["saved"], stopped.checkpoint)
    client.delete(job_id)
    with pytest.raises(JobNotFound):
        client.get(job_id)
    assert (site.output(stopped) / "checkpoints" / Path(stopped.checkpoint).name).exists()


def test_one_whose_watcher_is_gone_is_read_to_its_end_and_says_to_resume_in_place_of_a_retry(site, old_source):
    with by_the_release(site, old_source, "run", counter(site, retries=1, retry_delay=0)) as launcher:
        job_id = counting(site)
        launcher.kill()
        launcher.wait()
    until(lambda: not records.load(job_id).is_watched())
    release(site, job_id, fail=True)
    result = site.client().wait(job_id)
    assert result.attempts[0].failure.message == "ValueError: told to fail"
    counts = site.lines(job_id, node=1, attempt=1)
    assert counts == [f"count {number}" for number in range(len(counts))] != []
    if result.status != "succeeded" or site.backend.kind != "slurm":  # an allocation may have retried by itself
        assert (result.status, f"`resume: {job_id}`" in result.failure.message) == ("failed", True)
