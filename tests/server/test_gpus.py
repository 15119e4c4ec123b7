"""Who gets which GPU, as the nodes see it. The GPUs are stand-ins; tests/gpu has what needs a real one."""

import json
import os
import pickle
import subprocess
import sys
import time

import pytest

from prefect_trainer import InvalidJob, Job, JobFailed
from prefect_trainer.engines.container.transport.helpers import helper_spec
from prefect_trainer.engines.process import reservations
from prefect_trainer.state import records
from support import docs, gpus
from support.sites import CONTAINERS
from support.waiting import until

pytestmark = [pytest.mark.on("process", *CONTAINERS), pytest.mark.xdist_group("gpus")]

# It gives the GPUs that it can use, after it has waited for a time or for a file.
LOOK = """
import os, subprocess, time

def look(seconds=0, wait=False, fail_first=False):
    began = time.time()
    found = os.environ.get("CUDA_VISIBLE_DEVICES")
    if found is None:
        found = subprocess.getoutput("nvidia-smi --query-gpu=uuid --format=csv,noheader")
    print("holding")
    time.sleep(seconds)
    while wait and not os.path.exists("go") and not node.should_stop():
        time.sleep(0.05)
    if fail_first and os.environ["TRAINER_ATTEMPT"] == "1":
        raise ValueError("first try")
    return {"gpus": [gpu for gpu in found.replace(",", " ").split() if gpu.startswith("GPU-")],
            "began": began, "ended": time.time()}

from prefect_trainer import node
"""
LAUNCHER = """
import json, sys
from prefect_trainer import Client
from prefect_trainer.engines.registry import of_kind

kind, backend, job = json.loads(sys.argv[1])
client = Client(of_kind(kind).settings(**backend))
print("ready", flush=True)
sys.stdin.read()
print(client.run(job).model_dump_json())
"""


@pytest.fixture
def ids(site, tmp_path, monkeypatch):
    found = gpus.pretend(tmp_path / "bin", monkeypatch) if site.name == "process" else gpus.of_engine(site)
    yield found
    for gpu in found if site.name == "process" else ():
        (reservations.FOLDER / gpu).unlink(missing_ok=True)


@pytest.fixture
def launchers(site):
    """Starts a process that runs a job once its input is closed."""
    started = []

    def start(**fields):
        job = site.job(**fields).model_dump(mode="json", exclude_unset=True)
        argv = [sys.executable, "-c", LAUNCHER, json.dumps([site.backend.kind, site.backend.public(), job])]
        started.append(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def looking(asked, *, nodes=1, kwargs=None, **fields):
    return {
        "function": "look.py:look",
        "files": {"look.py": LOOK},
        "kwargs": kwargs or {},
        "nodes": nodes,
        "processes_per_node": 1,
        "resources": {"gpus": asked},
        **fields,
    }


def seen(result):
    return [value["gpus"] for value in result.values]


def hold(site, asked, **fields):
    job_id, future = site.start(**looking(asked, kwargs={"wait": True}, **fields))
    site.wait_for_line(job_id, "holding")
    return job_id, future


def refusal(site, **fields):
    """A container engine is asked only once there is an image, so there the job fails instead."""
    with pytest.raises(InvalidJob if site.name == "process" else JobFailed) as caught:
        site.run(**fields, retries=2)
    if site.name != "process":
        assert [attempt.failure.kind for attempt in caught.value.result.attempts] == ["setup"]
    return str(caught.value)


@pytest.mark.everywhere
@pytest.mark.slow_on("docker")
def test_nodes_get_disjoint_gpus_by_count_and_by_id_and_none_unless_asked(site, ids):
    roles = {
        "counted": {"nodes": 2, "resources": {"gpus": 1}},
        "named": {"resources": {"gpus": [0, ids[2]]}},
        "bare": {},
    }
    result = site.run(**looking(0, roles=roles))
    assert seen(result) == [[ids[1]], [ids[3]], [ids[0], ids[2]], []]
    assert [node.gpus for node in result.attempts[0].nodes] == seen(result)


@pytest.mark.slow_on("docker")
def test_all_gpus_are_shared_out_with_one_process_for_each(site, ids):
    result = site.run(**looking("all", nodes=2, processes_per_node=None))
    assert seen(result) == [ids[:2], ids[:2], ids[2:], ids[2:]]


def test_a_job_that_can_never_fit_is_refused_before_its_packages_are_installed(site, ids):
    message = refusal(site, **looking(3, nodes=2, packages=["--no-index", "absent"]))
    assert "2 nodes x 3 GPUs asked, but this engine has 4" in message


def test_a_gang_waits_ahead_of_later_small_jobs_says_for_whom_and_loses_no_time(site, ids, cli):
    holder, held = hold(site, [1])
    waiter, waited = site.start(**looking(2, nodes=2, timeout="1h", start_timeout="10m"))
    assert f"{holder} holds GPU 1" in gpus.wait_in_queue(site, waiter)
    queued_at, deadline = time.time(), records.load(waiter).watch.deadline
    small, last = site.start(**looking(1))
    assert f"number 2 in the queue, after {waiter}" in gpus.wait_in_queue(site, small)
    assert [site.client().get(each).queue_place for each in (holder, waiter, small)] == [None, 1, 2]
    assert "Place in the queue\t2" in cli("status", small)[1]
    assert (site.client().get(waiter).status, site.running(waiter)) == ("queued", [])
    in_queue = time.time() - queued_at
    site.touch(holder, "go")
    held.result()
    assert seen(waited.result()) == [ids[:2], ids[2:]]
    assert records.load(waiter).watch.deadline - deadline > in_queue / 2
    assert last.result().value["began"] > max(value["ended"] for value in waited.result().values)


@pytest.mark.leaves_jobs
@pytest.mark.slow_on("docker")
def test_the_queue_passes_a_job_that_wants_other_gpus_and_one_whose_launcher_is_gone(site, ids, launchers):
    holder, held = hold(site, [0])
    launcher = launchers(**looking([0, 1]))
    launcher.stdin.close()
    gpus.wait_in_queue(site, until(lambda: {record.id for record in records.all_records()} - {holder}).pop())
    assert seen(site.run(**looking(2))) == [ids[2:]]
    launcher.kill()
    launcher.wait()
    assert seen(site.run(**looking(3))) == [ids[1:]]
    site.touch(holder, "go")
    held.result()


@pytest.mark.on("process")
@pytest.mark.slow
def test_a_job_may_wait_for_longer_than_its_time_limits(site, ids):
    holder, _ = hold(site, "all")
    waiter, waited = site.start(**looking(1, timeout=12, start_timeout=12))
    gpus.wait_in_queue(site, waiter)
    with pytest.raises(TimeoutError):
        site.client().wait(waiter, timeout=13)
    site.touch(holder, "go")
    assert waited.result().status == "succeeded"


@pytest.mark.slow_on("docker")
def test_gpus_are_held_between_attempts_and_a_waiting_job_can_be_stopped(site, ids):
    retried, _ = site.start(**looking("all", kwargs={"fail_first": True}, retries=1, retry_delay="1h"))
    until(lambda: any(event.verb == "retried" for event in site.client().events(retried)))
    waiter, waited = site.start(**looking(1))
    assert f"{retried} holds GPU 0, 1, 2, 3" in gpus.wait_in_queue(site, waiter)
    site.client().stop(waiter)
    assert (waited.result().status, waited.result().attempts) == ("cancelled", [])
    site.client().stop(retried)


@pytest.mark.slow_on("docker")
def test_a_retry_gets_the_same_gpus_and_kept_nodes_hold_none(site, ids):
    result = site.run(**looking(2, nodes=2, kwargs={"fail_first": True}, retries=1, retry_delay=0, keep_nodes="always"))
    assert [[node.gpus for node in attempt.nodes] for attempt in result.attempts] == [[ids[:2], ids[2:]]] * 2
    assert seen(site.run(**looking("all"))) == [ids]


@pytest.mark.leaves_jobs
@pytest.mark.slow_on("process")
def test_gpus_outlive_a_killed_launcher_and_come_free_with_its_nodes(site, ids, launchers):
    launcher = launchers(**looking("all", kwargs={"wait": True}))
    launcher.stdin.close()
    orphan = until(records.all_records)[0].id
    site.wait_for_line(orphan, "holding")
    launcher.kill()
    launcher.wait()
    waiter, waited = site.start(**looking(1))
    assert orphan in gpus.wait_in_queue(site, waiter)
    site.kill_node(orphan, "node-0")
    assert seen(waited.result()) == [ids[:1]]


def run_at_once(launchers, shapes):
    processes = [launchers(**looking(count, nodes=nodes, kwargs={"seconds": 0.5})) for nodes, count in shapes]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(shapes)
    for process in processes:
        process.stdin.close()
    results = [json.loads(process.stdout.read()) for process in processes]
    for (nodes, count), result in zip(shapes, results, strict=True):
        assert (result["status"], len(result["attempts"])) == ("succeeded", 1)
        assert [len(value["gpus"]) for value in result["values"]] == [count] * nodes
    assert not gpus.overlaps(results)


@pytest.mark.slow_on("docker")
@pytest.mark.long
def test_jobs_from_separate_processes_never_share_a_gpu(ids, launchers, site):
    run_at_once(launchers, [(1, 3), (2, 1), (1, 2), (1, 1)])


@pytest.mark.slow
@pytest.mark.on("docker")
def test_twenty_jobs_at_once_all_finish_and_never_share_a_gpu(ids, launchers, site):
    run_at_once(launchers, [(1, 1), (1, 2), (2, 1), (1, 1), (1, 4), (1, 1), (1, 3), (1, 1), (2, 2), (1, 1)] * 2)


@pytest.mark.on("docker", "podman")
def test_a_running_node_keeps_its_gpu_when_its_claim_is_pruned(site, ids):
    holder, held = hold(site, [0])
    [claim] = site.api.containers(f"prefect-trainer.job={holder}", "prefect-trainer.part=gpu")
    site.api.remove(claim.id)
    assert seen(site.run(**looking(1))) == [[ids[1]]]
    site.touch(holder, "go")
    assert held.result().status == "succeeded"


@pytest.mark.on("docker")
@pytest.mark.slow
def test_a_job_whose_claim_cannot_be_made_waits_and_holds_nothing(site, ids):
    in_the_way = site.api.create(helper_spec(site.image("python"), ["true"], {}, f"prefect-trainer-{ids[3].lower()}"))
    try:
        waiter, waited = site.start(**looking("all"))
        assert "another job is taking them" in gpus.wait_in_queue(site, waiter)
    finally:
        site.api.remove(in_the_way)
    assert seen(waited.result()) == [ids]


def drop_gpu_requests(site, monkeypatch):
    """As Podman 4's Docker-compatible API does."""
    kind, create = type(site.api), type(site.api).create

    def create_without_gpus(api, spec):
        spec.gpus = []
        spec.env.pop("NVIDIA_VISIBLE_DEVICES", None)
        return create(api, spec)

    monkeypatch.setattr(kind, "create", create_without_gpus)


@pytest.mark.on("docker", "podman")
def test_a_node_that_did_not_get_its_gpus_runs_nothing(site, ids, monkeypatch):
    drop_gpu_requests(site, monkeypatch)
    result = site.fail(**looking(1))
    assert result.failure.kind == "setup"
    assert f"does not list {ids[0]}" in result.failure.message
    assert "holding" not in site.lines(result.id)


@pytest.mark.on("process", "docker", "podman")
def test_an_engine_with_no_gpus_refuses_the_job(site, tmp_path, monkeypatch):
    if site.name == "process":
        gpus.pretend(tmp_path / "bin", monkeypatch, count=0)
    else:
        drop_gpu_requests(site, monkeypatch)
    assert ("lists no GPU" if site.name == "process" else "no NVIDIA GPU") in refusal(site, **looking("all"))


@pytest.mark.on("process")
def test_our_own_cuda_visible_devices_narrows_what_jobs_get(site, ids, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"3,{ids[1][:12]},3")
    assert seen(site.run(**looking("all"))) == [[ids[3], ids[1]]]
    assert "CUDA_VISIBLE_DEVICES" in refusal(site, **looking(3))
    assert "resources.gpus instead" in refusal(site, **looking(1, env={"CUDA_VISIBLE_DEVICES": "0"}))


@pytest.mark.on("process")
@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_another_user_waits_for_our_gpus_and_then_gets_them(site, ids):
    def claim_as_nobody():
        plan = records.load(holder).plan.model_copy(update={"id": "theirs"})
        program = (
            "import os, pickle, sys; from prefect_trainer.engines.process import reservations\n"
            "plan, there = pickle.load(sys.stdin.buffer); os.setgid(65534); os.setuid(65534)\n"
            "print(reservations.reserve(plan, there))"
        )
        return subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps((plan, ids))).decode()

    holder, held = hold(site, [2])
    assert f"{holder} holds GPU 2" in claim_as_nobody()
    site.touch(holder, "go")
    held.result()
    assert ids[2] in claim_as_nobody()


@pytest.mark.on("process")
def test_the_documented_jobs_get_the_documented_gpus(site, ids):
    counts = []
    for example in docs.blocks("gpus.md", "yaml"):
        with open("job.yaml", "w") as file:
            file.write(example)
        with open("train.py", "w") as file:
            file.write("")
        requests = site.client().dry_run(Job.from_file("job.yaml"))["requests"]
        counts.append([request["env"]["CUDA_VISIBLE_DEVICES"].count("GPU-") for request in requests])
    assert counts == [[4], [2, 1, 1]]
    assert not os.path.exists(reservations.FOLDER / ids[0])
