"""An ordinary DDP script, which imports nothing of ours: `ddp.py [FOLDER SECONDS]`.

Given a folder, its last rank is killed once, after that long a time of healthy training.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def train(folder: str = "", seconds: str = "0") -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()

    killed = Path(folder, "killed")
    is_first = bool(folder) and not killed.exists()
    step()
    began = time.time()
    while is_first:
        step()
        time.sleep(0.01)
        if dist.get_rank() == dist.get_world_size() - 1 and time.time() > began + float(seconds):
            killed.write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(total := torch.tensor([dist.get_rank() + 1]))
    away = f"away={began - float(killed.read_text())};" if folder else ""
    os.write(1, f"sum={total.item()}; {away}\n".encode())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(*sys.argv[1:])
    dist.destroy_process_group()
    os._exit(0)  # Gloo now and then aborts while the interpreter shuts down
