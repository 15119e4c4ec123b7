"""A job that hangs is ended, and says which rank was where."""

import os
import signal
import time

import pytest

from prefect_trainer import node
from support.waiting import until

SKIPS_A_COLLECTIVE = """\
import time
import torch
import torch.distributed as dist
from prefect_trainer import node

def load_shard():
    while True: print("retrying the shard"); time.sleep(0.2)

dist.init_process_group()
for step in range(1, 10):
    if step == 4 and dist.get_rank() == 2:
        load_shard()
    dist.all_reduce(torch.ones(1))
    node.report(step=step)
"""


@pytest.mark.on("docker")
@pytest.mark.slow
def test_the_rank_that_skips_a_collective_and_keeps_printing_is_named_with_its_line(site):
    job = {"script": "train.py", "files": {"train.py": SKIPS_A_COLLECTIVE}, "runtime": "torch-direct", "torch": True}
    failure = site.fail(**job, nodes=2, processes_per_node=2, progress_timeout=45).failure
    assert (failure.kind, failure.node, failure.rank) == ("stalled", 1, 2)
    assert failure.message == (
        "there was no new step or checkpoint for 45s: "
        "ranks 0-1, 3 wait in all_reduce (train.py:13); rank 2 is in load_shard (train.py:7)"
    )
    assert failure.traceback.count("most recent call last") == 2


@pytest.mark.everywhere
@pytest.mark.slow_on("docker", "kubernetes", "podman", "rootless", "slurm")
def test_a_stall_folds_equal_stacks_and_is_retried(site):
    def wait_for_data():
        time.sleep(600)

    def fit():
        if os.environ["TRAINER_ATTEMPT"] == "1":
            wait_for_data()

    result = site.run(fit, nodes=2, processes_per_node=2, stall_timeout=6, retries=1, retry_delay=0)
    failure = result.attempts[0].failure
    assert (failure.kind, failure.rank) == ("stalled", None)
    assert "ranks 0-3 are in wait_for_data (test_hangs.py:" in failure.message
    assert failure.traceback.count("in wait_for_data") == 1


@pytest.mark.on("process")
def test_a_timeout_gives_the_stacks_and_then_the_grace_period(site):
    def fit():
        node.should_stop()
        while not node.should_stop():
            time.sleep(1)
        print("saved")

    result = site.fail(fit, timeout=8)
    assert (result.failure.kind, site.lines(result.id)) == ("timeout", ["saved"])
    assert result.failure.traceback.startswith("rank 0 is in fit (test_hangs.py:")


@pytest.mark.on("process")
@pytest.mark.slow
def test_a_frozen_rank_and_one_that_holds_the_gil_are_named(site):
    def fit():
        import ctypes

        import torch.distributed as dist

        dist.init_process_group()
        dist.barrier()
        time.sleep(1)
        print("ready")
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        mutex = ctypes.create_string_buffer(64)
        while dist.get_rank() == 2:  # the second turn blocks with the GIL held. A signal would end a sleep.
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        dist.barrier()

    job_id, _ = site.start(fit, runtime="torch-direct", processes_per_node=3, grace_period=0)
    site.wait_for_line(job_id, "ready", 3)
    named = ("rank 0 waits in barrier", "rank 1 is frozen", "rank 2 holds the GIL in fit (test_hangs.py:")
    until(lambda: (text := site.client().stacks(job_id)) and all(each in text for each in named))
    site.client().stop(job_id)


@pytest.mark.parametrize("sign", ["step", "checkpoint"])
@pytest.mark.on("process")
def test_a_job_that_goes_on_with_steps_or_checkpoints_has_progress(site, sign):
    def fit():
        for step in range(40):
            time.sleep(0.2)
            if sign == "step":
                node.report(step=step)
            else:
                with node.checkpoint(step):
                    pass

    assert len(site.run(fit, progress_timeout=6).attempts) == 1


@pytest.mark.on("process")
def test_the_same_step_over_and_over_is_no_progress(site):
    def fit():
        while True:
            node.report(step=1)
            time.sleep(0.1)

    assert "no new step or checkpoint for 2s" in site.fail(fit, progress_timeout=2).failure.message
