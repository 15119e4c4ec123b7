"""Runs the real torchrun, with a stand-in for each rank."""

from __future__ import annotations

import os
import socket
import sys
import time


def _wait_for_store() -> None:
    """A torchrun that finds no store backs off for a second or more; knocking is quicker."""
    while True:
        try:
            socket.create_connection((os.environ["PET_MASTER_ADDR"], int(os.environ["PET_MASTER_PORT"])), 3).close()
            return
        except OSError:
            time.sleep(0.02)


def main() -> None:
    from torch.distributed import run

    if os.environ["PET_NODE_RANK"] != "0":
        _wait_for_store()
    stand_in = os.path.join(os.path.dirname(__file__), "stand_in.py")
    run.main([f"--rdzv_id={os.environ['TRAINER_JOB_ID']}", "--no_python", sys.executable, "-I", "-S", stand_in])


if __name__ == "__main__":
    main()
