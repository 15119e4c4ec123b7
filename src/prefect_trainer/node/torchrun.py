"""Runs the real torchrun, with a stand-in for each rank."""

from __future__ import annotations

import gc
import os
import sys

from prefect_trainer.node.torch_store import wait_for_store


def main() -> None:
    gc.disable()  # looking for garbage is a tenth of the time that torch takes to import
    from torch.distributed import run

    gc.freeze()
    gc.enable()
    if os.environ["PET_NODE_RANK"] != "0":
        wait_for_store(os.environ["PET_MASTER_ADDR"], int(os.environ["PET_MASTER_PORT"]))
    stand_in = os.path.join(os.path.dirname(__file__), "stand_in.py")
    run.main([f"--rdzv_id={os.environ['TRAINER_JOB_ID']}", "--no_python", sys.executable, "-I", "-S", stand_in])


if __name__ == "__main__":
    main()
