"""A job across real machines, on a disk that shows others' files late and hides their locks."""

import os
import time
from pathlib import Path

import pytest

from prefect_trainer import node
from support import machines
from support.waiting import until

pytestmark = [pytest.mark.disruptive, pytest.mark.on("kubernetes")]


@pytest.fixture
def client(site):
    return site.client(**machines.settings())


def fit(steps=10**6):
    """Every rank saves a shard at each step. The first attempt never ends by itself."""
    folder, size = node.latest_checkpoint(), int(os.environ["WORLD_SIZE"])
    shards = sorted(path.read_text() for path in folder.glob("shard-*")) if folder else ["0"] * size
    if shards != shards[:1] * size:
        raise ValueError(f"a torn checkpoint: {shards}")
    first, attempt = int(shards[0]) + 1, os.environ["TRAINER_ATTEMPT"]
    for step in range(first, first + (10**6 if attempt == "1" else steps)):
        with node.checkpoint(step) as folder:
            (folder / f"shard-{os.environ['RANK']}").write_text(str(step))
        print("saved", step)
        time.sleep(0.3)
    return first


def hosts(attempt):
    return [each.host for each in attempt.nodes]


def test_pods_on_two_machines_get_the_whole_code_every_time(site, client):
    files = {f"package/part{number}.py": f"N = {number}" for number in range(200)}
    files["main.py"] = "print(sum(__import__(f'package.part{n}', fromlist=['N']).N for n in range(200)))"
    Path("data.txt").write_text("data")
    for _ in range(3):
        result = client.run(site.job(script="main.py", files=files, nodes=4, inputs={"data": "data.txt"}))
        assert (len(result.attempts), len(set(hosts(result.attempts[0])))) == (1, 2)
        assert site.lines(result.id) == ["19900"] * 4


@pytest.mark.parametrize("victim", [0, 1])
def test_a_job_whose_machine_loses_power_goes_on_on_the_other_with_no_false_warning(site, client, victim):
    job_id, done = site.start(fit, client=client, nodes=2, node_timeout=10, kwargs={"steps": 3})
    site.wait_for_line(job_id, "saved 5", 2)
    dead = site.pod(job_id, f"node-{victim}")["spec"]["nodeName"]
    with machines.harmed(dead, "off"):
        result = done.result()
        assert not site.leftovers(job_id)
    first, second = result.attempts
    assert (result.status, result.warnings, first.failure.kind, first.failure.node) == (
        "succeeded",
        [],
        "interrupted",
        victim,
    )
    assert hosts(first)[victim] == dead
    assert dead not in hosts(second)
    assert result.value >= 6


def test_a_lone_node_that_is_cut_off_is_replaced_and_saves_nothing_when_it_comes_back(site, client):
    job_id, done = site.start(fit, client=client, node_timeout=10)
    site.wait_for_line(job_id, "saved 3")
    away = site.pod(job_id, "node-0")["spec"]["nodeName"]
    with machines.harmed(away, "cut"):
        site.wait_for_line(job_id, "saved", 10, attempt=2)
    until(lambda: "shipped/entry.py" not in machines.command(away, "run", "ps", "-ef"), what="its end")
    result = client.stop(job_id)
    assert (len(result.attempts), done.result().warnings) == (2, [])
    assert result.checkpoint.endswith("attempt-2")
    resumed = client.run(site.job(lambda: node.latest_checkpoint().name, output=result.output, resume=True))
    assert resumed.value.endswith("attempt-2")


@pytest.mark.timeout(600)
def test_a_job_that_fits_only_on_the_lost_machine_waits_for_it_to_come_back(site):
    settings = machines.settings()
    only = machines.ready()[0]
    client = site.client(**settings | {"node_selector": {"kubernetes.io/hostname": only}})
    job_id, done = site.start(fit, client=client, node_timeout=10, kwargs={"steps": 1}, interruption_retries=1)
    site.wait_for_line(job_id, "saved 3")
    with machines.harmed(only, "off"):
        until(lambda: len(client.get(job_id).attempts) == 2)
    assert (done.result().status, hosts(done.result().attempts[1])) == ("succeeded", [only])
