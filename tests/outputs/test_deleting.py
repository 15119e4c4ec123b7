"""Deleting an output takes what its job made, and nothing else."""

import os
import signal
from pathlib import Path

import pytest

from prefect_trainer import InvalidJob, node
from support import disks, hosts
from support.launchers import counter, counting, program, running
from support.waiting import until

pytestmark = pytest.mark.on("process")


def save(steps=1):
    (node.output_dir() / "model").write_text("weights")
    for step in range(steps):
        with node.checkpoint(step) as folder:
            (folder / "state").touch()


def assert_left(site, result, reason):
    with pytest.raises(InvalidJob, match=reason):
        site.client().delete(result.id, output=True)
    assert (site.output(result) / "model").read_text() == "weights"


def test_an_output_with_a_disk_mounted_below_it_is_left(site):
    result = site.run(save)
    with disks.small(Path(result.output, "data")) as disk:
        (disk / "corpus").touch()
        assert_left(site, result, "a disk is mounted at")
        assert (disk / "corpus").exists()


@pytest.mark.on("process", "ssh", "slurm")
@pytest.mark.everywhere
@pytest.mark.slow_on("slurm")
def test_an_output_that_was_there_before_or_has_newer_files_is_left(site, cli):
    before = "before"
    if isinstance(site, hosts.HostSite):
        before = f"{site.backend.output_root}/before-{os.urandom(4).hex()}"
        hosts.as_root(hosts.names()[0], "runuser", "-u", "lab", "--", "mkdir", "-p", before)
    else:
        os.mkdir(before)
    assert_left(site, site.run(save, output=before), "not made for this job")

    result = site.run(save)
    notes = site.output(result) / "notes.txt"
    until(lambda: notes.write_text("mine") and notes.stat().st_mtime > result.attempts[0].ended_at.timestamp() + 3)
    os.utime(notes, (0, 0))  # as `cp -p` or `tar` leave it
    assert_left(site, result, r"notes\.txt.* after the job had ended")
    cli("prune", "--outputs", "--older-than", "0")
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("by", ["an argument", "a variable", "a link as its input", "a link in its input"])
def test_an_output_that_a_live_job_reads_by_any_name_is_left(site, by):
    result = site.run(save)
    Path("data").mkdir()
    Path("data/model").symlink_to(f"{result.output}/model")
    fields = {
        "an argument": {"command": ["sh", "-c", "sleep 300", f"--init={result.output}/model"]},
        "a variable": {"env": {"INIT": os.path.abspath("data/model")}},
        "a link as its input": {"inputs": {"start": "data/model"}},
        "a link in its input": {"inputs": {"start": "data"}},
    }[by]
    reader, _ = site.start(**{"command": ["sleep", "300"]} | fields)
    assert_left(site, result, f"the job {reader} uses it")
    site.client().stop(reader)
    site.client().delete(result.id, output=True)
    assert not os.path.exists(result.output)


def test_checkpoints_are_not_pruned_through_a_link(site):
    Path("archive").mkdir()
    Path("out").mkdir()
    Path("out/checkpoints").symlink_to(Path("archive").absolute())
    result = site.run(save, kwargs={"steps": 3}, output="out", keep_checkpoints=1)
    assert len(list(Path("archive").glob("step-*"))) == 3
    assert any("is a link or a mount" in text for text in result.warnings)


def test_delete_beside_a_suspended_launcher_stops_the_job_and_says_why_it_can_do_no_more(site):
    with running(program(site, counter(site), "Client(backend).run(job)")) as launcher:
        job_id = counting(site)
        launcher.send_signal(signal.SIGSTOP)
        with pytest.raises(InvalidJob, match=f"process {launcher.pid}, is suspended"):
            site.client().delete(job_id)
        assert not site.running(job_id)
        launcher.send_signal(signal.SIGCONT)
        launcher.wait()
    site.client().delete(job_id)
    assert site.own_jobs() == []
