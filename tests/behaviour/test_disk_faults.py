"""A disk that is full, read-only or wiped ends no healthy job, and hides none."""

import shutil
import time
from pathlib import Path

import pytest

from prefect_trainer import JobFailed, node
from prefect_trainer._remote.common import spool
from prefect_trainer.local.home import home
from prefect_trainer.state import records
from support import disks
from support.launchers import assert_counted_once, counter, counting, release
from support.waiting import until

pytestmark = pytest.mark.on("process")  # an engine in a mount namespace of its own would not see our small disks


def start_counter(site, **fields):
    job_id, done = site.start(**counter(site, **fields).model_dump(exclude_unset=True))
    counting(site)
    return job_id, done


def warned_of(caplog, text):
    until(lambda: text in caplog.text, what=f"the warning {text!r}")


def test_an_output_disk_that_is_full_for_a_while_loses_neither_the_job_nor_a_line(site, tmp_path, caplog):
    with disks.small(tmp_path / "disk") as disk:
        job_id, done = start_counter(site, output=disk / "out")
        with disks.full(disk):
            warned_of(caplog, "No space left on device")
            seen = len(site.lines(job_id))
            until(lambda: len(site.lines(job_id)) > seen + 10, what="lines that are read while the disk is full")
        release(site, job_id)
        result = done.result()
        assert (result.status, len(result.attempts)) == ("succeeded", 1)
        (warning,) = result.warnings
        assert str(disk) in warning
        assert not records.load(job_id).files.overflowing()
        assert_counted_once(site, job_id)
        assert not list(disk.glob("out/prefect-trainer/*/.*"))


def test_a_home_that_is_full_for_a_while_loses_neither_the_job_nor_a_line(site, caplog):
    with disks.small(home()) as disk:
        job_id, done = start_counter(site)
        with disks.full(disk):
            warned_of(caplog, "cannot be written")
            time.sleep(3)  # the fault itself: long enough for each node's spool to need another page
            assert site.client().get(job_id).status == "running"
        release(site, job_id)
        assert (done.result().status, len(done.result().attempts)) == ("succeeded", 1)
        assert_counted_once(site, job_id)


def test_stop_and_delete_need_no_free_space(site):
    with disks.small(home()) as disk:
        job_id = site.client().submit(site.job(command=["sh", "-c", "echo up; sleep 600"], nodes=2))
        site.wait_for_line(job_id, "up", 2)
        with disks.full(disk):
            assert site.client().stop(job_id).status == "cancelled"
            assert not site.leftovers(job_id)
            site.client().delete(job_id)
        assert records.all_ids() == []


@pytest.mark.parametrize("is_home", [False, True], ids=["output", "home"])
def test_a_checkpoint_that_fills_the_disk_is_the_cause_with_its_path(site, tmp_path, is_home):
    def fill():
        with node.checkpoint(1) as folder:
            (folder / "weights").write_bytes(bytes(32 << 20))

    with disks.small(home() if is_home else tmp_path / "disk") as disk:
        result = site.fail(fill, output=disk / "out", retries=1, retry_delay=0)
        assert [attempt.failure.kind for attempt in result.attempts] == ["error", "error"]
        assert f"The disk is full at {disk / 'out'}" in result.failure.remedy
        assert site.client().get(result.id).failure == result.failure
        site.client().delete(result.id)


@pytest.mark.everywhere
@pytest.mark.on("process", "docker", "podman")
def test_a_job_whose_output_is_deleted_goes_on_and_is_listed_read_and_stopped(site, tmp_path):
    job_id, done = site.start(command=["sh", "-c", "while echo on; do sleep 0.1; done"], nodes=2, output=tmp_path / "o")
    site.wait_for_line(job_id, "on", 4)
    shutil.move(tmp_path / "o", tmp_path / "bin")
    shutil.rmtree(tmp_path / "bin")
    site.wait_for_line(job_id, "on", 10)
    assert [job.status for job in site.own_jobs()] == ["running"]
    assert site.running(job_id) == ["node-0", "node-1"]
    assert site.client().stop(job_id).status == done.result().status == "cancelled"
    assert not (tmp_path / "o").exists()


def test_a_retry_after_the_output_was_deleted_says_so(site, tmp_path):
    with pytest.raises(JobFailed, match="was removed, and the job's code with it"):
        site.run(command=["sh", "-c", 'rm -r "$TRAINER_OUTPUT_DIR"; exit 1'], output=tmp_path / "o", retries=3)


@pytest.mark.on("process", "docker")
def test_a_job_whose_output_turns_read_only_succeeds_and_its_lines_are_kept(site, tmp_path, caplog):
    job_id, done = start_counter(site, output=tmp_path / "out")
    with disks.read_only(tmp_path / "out" / "prefect-trainer"):
        warned_of(caplog, "Read-only file system")
        release(site, job_id)
        assert done.result().status == "succeeded"
        assert_counted_once(site, job_id)


@pytest.mark.long
def test_a_nodes_spool_is_bounded_and_no_line_is_lost_for_that(site):
    def flood():
        for number in range(100):
            print(f"{number} {'x' * 1000}\n" * 1000, end="")

    result = site.run(flood, keep_nodes="always")
    assert sum(path.stat().st_size for path in home("processes").rglob("*.out*")) < 7 * spool.SEGMENT
    log = Path(result.output, "prefect-trainer", result.id, "logs/attempt-1/node-0.log")
    assert log.read_bytes().count(b"x\n") == 100_000


@pytest.mark.parametrize("name", ["t" * 200, "with:colon"], ids=["long", "colon"])
def test_an_odd_temporary_folder_does_no_harm(site, tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / name))
    assert site.run(lambda: node.report(loss=1) or 7).value == 7


def test_a_temporary_folder_that_is_cleaned_loses_neither_the_last_save_nor_a_stack(site, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    job_id, _ = start_counter(site)
    for folder in [*(tmp_path / "tmp").iterdir()]:
        shutil.rmtree(folder)
    assert site.client().stop(job_id).checkpoint

    def clean_and_hang():
        import os

        shutil.rmtree(os.environ["TRAINER_NODE_FOLDER"])
        time.sleep(600)

    assert "clean_and_hang" in site.fail(clean_and_hang, stall_timeout=2).failure.traceback


def test_an_output_with_a_colon_runs_functions_and_shows_tracebacks(site, tmp_path):
    files = {"fit.py": "import helper\ndef fit():\n    raise ValueError(helper.__file__)", "helper.py": ""}
    result = site.fail(function="fit.py:fit", files=files, output=tmp_path / "at-10:00")
    assert result.failure.message == f"ValueError: {tmp_path}/at-10:00/work/helper.py"
