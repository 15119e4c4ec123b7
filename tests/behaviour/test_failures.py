"""The cause that a failure is given, and the attempts that follow it."""

import os
import signal
import sys
import time

import pytest

from prefect_trainer import node
from support.waiting import until


def idle():
    print(f"ready {os.environ['RANK']}")
    if os.environ["TRAINER_ATTEMPT"] == "1":
        time.sleep(600)
    return int(os.environ["RANK"])


def end_rank_one(how):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        print("last words")
        if how == "exit":
            sys.exit(3)
        try:
            raise ValueError("bad batch")
        finally:
            dist.destroy_process_group()  # so that its peer's error comes first
            time.sleep(1)
    dist.barrier()


@pytest.mark.everywhere
@pytest.mark.slow_on("kubernetes")
def test_the_first_rank_to_raise_stops_the_gang_and_is_the_error_shown(site):
    def fit():
        if os.environ["RANK"] == "3":
            print("about to fail")
            raise ValueError("bad <batch>")
        time.sleep(600)

    result = site.fail(fit, nodes=2, processes_per_node=2)
    failure = result.failure
    assert (result.status, failure.kind, failure.node, failure.rank, failure.exit_code) == ("failed", "error", 1, 3, 1)
    assert failure.message == "ValueError: bad <batch>"
    assert 'raise ValueError("bad <batch>")' in failure.traceback
    assert "about to fail" in failure.last_lines
    assert not site.leftovers(result.id)


@pytest.mark.parametrize(
    ("runtime", "how", "code", "message"),
    [("torch-distributed", "exit", 3, "exited with code 3"), ("torch-direct", "raise", 1, "ValueError: bad batch")],
)
@pytest.mark.slow_on("docker")
@pytest.mark.long
def test_a_peer_that_loses_its_connection_in_a_collective_is_not_the_cause(site, runtime, how, code, message):
    failure = site.fail(end_rank_one, torch=True, runtime=runtime, nodes=2, kwargs={"how": how}).failure
    assert (failure.kind, failure.rank, failure.exit_code, failure.message) == ("error", 1, code, message)


def test_a_segfault_is_named_with_its_signal_and_stack(site):
    def crash():
        import ctypes

        ctypes.string_at(0)

    failure = site.fail(crash).failure
    assert (failure.kind, failure.signal, failure.exit_code) == ("error", "SIGSEGV", 139)
    assert any("in crash" in line for line in failure.last_lines)


def test_a_rank_that_raises_and_then_hangs_fails_the_job_at_once(site):
    def fit():
        import threading

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Thread(target=time.sleep, args=(600,)).start()
        raise RuntimeError("stuck on the way out")

    failure = site.fail(fit).failure
    assert (failure.message, failure.exit_code, failure.signal) == ("RuntimeError: stuck on the way out", 1, None)


@pytest.mark.on("process")
def test_an_error_in_a_subprocess_that_the_rank_tolerates_fails_nothing(site):
    def fit():
        import subprocess

        return subprocess.call([sys.executable, "-c", "1 / 0"])

    assert site.run(fit).value == 1


def test_a_commands_python_error_is_found_behind_its_shell(site):
    failure = site.fail(command=["sh", "-c", "python3 -c 'import not_installed'; exit 7"]).failure
    assert failure.exit_code == 7
    assert failure.message == "exited with code 7: ModuleNotFoundError: No module named 'not_installed'"
    assert "`packages`" in failure.remedy


@pytest.mark.everywhere
@pytest.mark.on("docker", "podman", "kubernetes")
def test_a_rank_killed_for_memory_names_the_limit(site):
    def hog():
        if os.environ["RANK"] == "1":
            return len([bytearray(b"x") * 2**24 for _ in range(200)])
        time.sleep(600)

    failure = site.fail(hog, nodes=2, resources={"memory": "128m"}).failure
    assert (failure.kind, failure.node) == ("out_of_memory", 1)
    assert "128Mi" in failure.message
    assert "resources.memory" in failure.remedy


@pytest.mark.on("docker", "podman")
@pytest.mark.slow
def test_too_little_shared_memory_gets_its_remedy(site):
    def share():
        import torch

        torch.ones(2**23).share_memory_()

    failure = site.fail(share, torch=True, runtime="torch-direct", resources={"shm": "8m"}).failure
    assert "resources.shm" in failure.remedy


@pytest.mark.on("process")
def test_a_full_disk_gets_its_remedy(site):
    assert "disk is full" in site.fail(lambda: os.write(os.open("/dev/full", os.O_WRONLY), b"x")).failure.remedy


@pytest.mark.on("process")
@pytest.mark.long
def test_a_collective_that_times_out_gets_its_remedy(site):
    def skip_a_collective():
        from datetime import timedelta

        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=3))
        time.sleep(600) if dist.get_rank() else dist.all_reduce(torch.ones(1), group=group)

    failure = site.fail(skip_a_collective, torch=True, runtime="torch-direct", nodes=2).failure
    assert "stall_timeout" in failure.remedy


@pytest.mark.parametrize(
    ("harm", "victim"),
    [("kill_node", 1), pytest.param("remove_node", 0, marks=pytest.mark.everywhere), ("preempt_node", 1)],
)
@pytest.mark.slow_on("docker")
def test_a_lost_node_is_retried_without_spending_the_jobs_own_retries(site, harm, victim):
    job_id, done = site.start(idle, nodes=3)
    site.wait_for_line(job_id, "ready", 3)
    getattr(site, harm)(job_id, f"node-{victim}")
    result = done.result()
    first = result.attempts[0].failure
    assert (result.status, result.values, first.kind, first.node) == ("succeeded", [0, 1, 2], "interrupted", victim)
    assert sorted(site.lines(job_id, attempt=1)) == ["ready 0", "ready 1", "ready 2"]


@pytest.mark.everywhere
def test_one_node_succeeding_and_another_vanishing_is_no_success(site):
    def fit():
        print("ready")
        time.sleep(600 * int(os.environ["RANK"]))

    job_id, done = site.start(fit, nodes=2, interruption_retries=0, retries=5)
    site.wait_for_line(job_id, "ready", 2)
    site.remove_node(job_id, "node-1")
    result = done.result()
    assert (result.status, result.failure.kind, result.failure.node, len(result.attempts)) == (
        "failed",
        "interrupted",
        1,
        1,
    )


@pytest.mark.slow_on("docker")
def test_a_preempted_job_that_saves_and_exits_cleanly_has_not_succeeded(site):
    def fit():
        if folder := node.latest_checkpoint():
            return (folder / "state").read_text()
        node.should_stop()
        print("ready")
        while not node.should_stop():
            time.sleep(0.05)
        with node.checkpoint(5) as folder:
            (folder / "state").write_text("saved")

    job_id, done = site.start(fit, nodes=2)
    site.wait_for_line(job_id, "ready", 2)
    site.preempt_node(job_id, "node-1")
    assert done.result().values == ["saved", "saved"]


@pytest.mark.slow_on("docker")
def test_retries_back_off_and_run_out(site):
    result = site.fail(lambda: sys.exit(int(os.environ["TRAINER_ATTEMPT"])), retries=2)
    assert [attempt.failure.exit_code for attempt in result.attempts] == [1, 2, 3]
    assert (result.failure.exit_code, result.retry_in) == (3, None)
    waits = [event.details["retry_in"] for event in site.client().events(result.id) if event.verb == "retried"]
    assert waits == [1, 2]
    assert (result.attempts[2].started_at - result.attempts[1].ended_at).total_seconds() >= 2


@pytest.mark.on("process")
def test_a_marked_exit_code_is_never_retried(site):
    assert len(site.fail(lambda: sys.exit(42), retries=3, no_retry_exit_codes=[42]).attempts) == 1


@pytest.mark.on("process")
def test_one_talking_node_is_enough_not_to_stall(site):
    def fit():
        for step in range(25):
            time.sleep(0.2)
            if os.environ["RANK"] == "1":
                node.report(step=step)

    assert len(site.run(fit, nodes=2, stall_timeout=3).attempts) == 1


@pytest.mark.slow_on("docker")
def test_the_deadline_fires_on_a_silent_rank_that_ignores_sigterm_and_is_not_retried(site):
    def hang():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)

    result = site.fail(hang, nodes=2, timeout=4, grace_period=1, retries=3)
    assert (result.failure.kind, len(result.attempts)) == ("timeout", 1)


@pytest.mark.on("process")
def test_the_deadline_spans_all_attempts(site):
    result = site.fail(lambda: sys.exit(1), timeout=4, retries=100, retry_delay="1h")
    assert [attempt.failure.kind for attempt in result.attempts] == ["error", "timeout"]


@pytest.mark.on("process")
def test_an_abort_on_the_way_out_hides_neither_a_value_nor_an_exception(site):
    def fit(divisor):
        import atexit

        atexit.register(os.abort)
        return 1 / divisor

    assert site.run(fit, kwargs={"divisor": 1}).value == 1
    failure = site.fail(fit, kwargs={"divisor": 0}).failure
    assert (failure.message, failure.exit_code) == ("ZeroDivisionError: division by zero", 1)
    assert site.fail(lambda: os.abort()).failure.signal == "SIGABRT"


@pytest.mark.parametrize("victim", ["torchrun", "supervisor", "reaper", "both"])
@pytest.mark.on("process")
def test_no_worker_outlives_a_killed_launcher_or_supervisor(site, victim):
    def fit():
        import subprocess

        subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("ready")
        time.sleep(600)

    runtime = "torch-distributed" if victim == "torchrun" else "plain"
    job_id, done = site.start(fit, runtime=runtime, interruption_retries=0)
    site.wait_for_line(job_id, "ready")
    reaper = site.reaper(job_id, "node-0")
    (supervisor,) = reaper.children()
    torchrun = [child for child in supervisor.children() if child.cmdline()[-1].endswith("torchrun")]
    if victim == "both":
        reaper.suspend()
    for process in {"torchrun": torchrun, "supervisor": [supervisor], "reaper": [reaper], "both": [supervisor, reaper]}[
        victim
    ]:
        process.kill()
    assert done.result().failure.kind == "interrupted"
    until(lambda: not site.processes(job_id), 10)


@pytest.mark.on("process")
def test_a_frozen_node_does_not_hold_up_a_failure(site):
    def fit():
        print("ready")
        while os.environ["RANK"] == "1" or not os.path.exists("go"):
            time.sleep(0.05)
        raise ValueError("now")

    job_id, done = site.start(fit, nodes=2)
    site.wait_for_line(job_id, "ready", 2)
    site.reaper(job_id, "node-1").children()[0].suspend()
    (site.output(site.client().get(job_id)) / "work/go").touch()
    assert done.result().failure.message == "ValueError: now"


@pytest.mark.on("process")
def test_half_a_gang_says_who_is_missing_and_gives_up_at_its_start_timeout(site, tmp_path):
    from prefect_trainer import JobFailed

    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n[ "$TRAINER_ROLE_RANK" = 1 ] && exec sleep 600\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    with pytest.raises(JobFailed, match=r"\(setup\).*node-1 did not join within start_timeout"):
        site.client(python=str(python)).run(site.job(idle, nodes=2, start_timeout=2))
