"""Shared memory outlives a killed process. A job's own is removed, and no one else's."""

import os
import time
from pathlib import Path

import pytest


def fill_and_fail(prefix):
    from multiprocessing import shared_memory

    attempt, rank = os.environ["TRAINER_ATTEMPT"], os.environ["RANK"]
    earlier = [name for name in os.listdir("/dev/shm") if name.startswith(f"{prefix}-") and f"-{attempt}-" not in name]
    shared_memory.SharedMemory(f"{prefix}-{attempt}-{rank}", create=True, size=4096)
    Path(f"made-{attempt}-{rank}").touch()
    while attempt == "1" and (rank == "0" or not os.path.exists("made-1-0")):
        time.sleep(0.05)
    if attempt == "1":
        os.kill(0, 9)  # with its resource tracker
    os._exit(len(earlier))


@pytest.mark.on("process", "docker")
def test_the_segments_of_killed_ranks_are_gone_before_the_retry_and_others_stay(site):
    prefix = f"test{os.urandom(4).hex()}"
    # In a container, torch's names for the processes of any job are alike.
    others = [Path(f"/dev/shm/torch_{pid}_{prefix}_0") for pid in range(2, 40)]
    for path in others:
        path.write_bytes(bytes(4096))
    try:
        client = site.client(ipc_mode="host") if site.name != "process" else site.client()
        result = client.run(site.job(fill_and_fail, kwargs={"prefix": prefix}, nodes=2, retries=1, retry_delay=0))
        assert (len(result.attempts), list(Path("/dev/shm").glob(f"{prefix}-*"))) == (2, [])
        assert [path for path in others if not path.exists()] == []
    finally:
        for path in Path("/dev/shm").glob(f"*{prefix}*"):
            path.unlink()
