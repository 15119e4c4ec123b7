"""A stored file that is torn or absurd harms no other job."""

import json
from pathlib import Path

import psutil
import pytest

from prefect_trainer import JobNotFound, node
from prefect_trainer.local.home import home
from prefect_trainer.state import records
from support.launchers import counter, counting
from support.waiting import until

pytestmark = pytest.mark.on("process")
DAMAGE = [b"", b'{"format": 2, "pl', b"[]", b'{"format": "x"}', b'{"format": 2, "plan": 7}', b"\xff" * 9, b"[" * 10**5]


def test_a_damaged_record_is_restored_from_its_second_copy(site):
    job_id = site.run(lambda: 7).id
    for content in DAMAGE:
        (home("jobs") / f"{job_id}.json").write_bytes(content)
        (result,) = site.own_jobs()
        assert (result.value, "was damaged" in result.warnings[0]) == (7, True)


def test_a_record_with_no_good_copy_is_named_and_can_be_deleted_and_the_rest_work(site, cli, caplog):
    good, bad = site.run(lambda: 7), site.client().submit(counter(site))
    counting(site, 2)
    next(p for p in psutil.Process().children() if p.status() != "zombie" and bad in p.cmdline()).kill()
    until(lambda: not records.load(bad).is_watched())
    for path in (home("jobs") / f"{bad}.json", home("jobs", bad) / "spare"):
        path.write_text("{")
    assert [job.id for job in site.own_jobs()] == [good.id]
    assert f"The record of job {bad} is damaged" in caplog.text
    assert site.run(lambda: 8).value == 8
    status, _, error = cli("status", bad)
    assert (status, f"prefect-trainer delete {bad}" in error) == (1, True)
    assert cli("delete", bad)[0] == 0
    assert not site.leftovers(bad)
    with pytest.raises(JobNotFound):
        site.client().get(bad)


def test_damaged_files_in_an_output_harm_neither_its_job_nor_the_next(site, tmp_path, caplog):
    def save():
        for step in (1, 2):
            with node.checkpoint(step):
                node.report(step=step)

    old = site.run(save, output=tmp_path / "out")
    folder = records.load(old.id).folder
    events = (folder / "events.jsonl").read_bytes().split(b"\n")
    (folder / "events.jsonl").write_bytes(b"\n".join([b'{"time": 3', b"[]", *events[1:]]))
    for path in (folder / "record.json", folder.parent / "code.json", folder.parent / "holders/000001"):
        path.write_bytes(b'\xff{"form')
    Path(old.checkpoint, ".prefect-trainer/complete.json").write_text(json.dumps({"order": 1e999}))
    assert site.client().events(old.id)[-1].verb == "succeeded"
    assert "2 damaged lines" in caplog.text
    new = site.run(lambda: node.latest_checkpoint().name, output=old.output, resume=True)
    assert new.value.startswith("step-00000001")
    assert new.warnings == [
        f"The checkpoint {Path(old.checkpoint).name} is damaged, and is not used: its complete.json cannot be read, or "
        "lists a file that it lacks."
    ]
