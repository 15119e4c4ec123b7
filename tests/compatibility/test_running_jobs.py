"""Jobs that the release of format 1 has started, and left running through an upgrade. That release really runs here."""

import subprocess
from pathlib import Path

import pytest

from benchmarks.releases import source_of
from prefect_trainer import JobNotFound
from prefect_trainer.storage import records
from support.launchers import assert_counted_once, counter, counting, release, running
from support.waiting import until

FORMAT_1 = "02975b1"

pytestmark = pytest.mark.on("process", "docker", "podman", "rootless", "kubernetes")  # the engines of that release


@pytest.fixture(scope="module")
def old_source(tmp_path_factory):
    try:
        return source_of(FORMAT_1, tmp_path_factory.mktemp("release"))
    except (subprocess.CalledProcessError, OSError):
        pytest.skip(f"this checkout's history lacks {FORMAT_1}")


def by_the_release(site, source, method, job):
    settings = site.backend.model_dump(mode="json", exclude_unset=True)
    program = (
        "from prefect_trainer import Client\nfrom prefect_trainer.spec.backends import settings_of\n"
        f"backend = settings_of({site.backend.kind!r})(**{settings!r})\n"
        f"Client(backend).{method}({job.model_dump(mode='json', exclude_unset=True)!r})"
    )
    return running("-c", program, env={"PYTHONPATH": str(source)})


def test_one_whose_watcher_lives_is_followed_stopped_resumed_from_and_deleted(site, old_source):
    with by_the_release(site, old_source, "submit", counter(site, output="kept")) as launcher:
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


def test_one_whose_watcher_is_gone_is_taken_over_and_retried_with_todays_nodes(site, old_source):
    with by_the_release(site, old_source, "run", counter(site, retries=1, retry_delay=0)) as launcher:
        job_id = counting(site)
        launcher.kill()
        launcher.wait()
    until(lambda: not records.load(job_id).is_watched())
    release(site, job_id, fail=True)
    result = site.client().wait(job_id)
    assert (result.status, result.attempts[0].failure.message) == ("succeeded", "ValueError: told to fail")
    counts = site.lines(job_id, node=1, attempt=1)
    assert counts == [f"count {number}" for number in range(len(counts))]
    assert_counted_once(site, job_id, attempt=2)
    assert (site.output(result) / "work/go").exists()
