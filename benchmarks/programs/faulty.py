"""DDP that saves every second, and loses a rank at intervals: `faulty.py SECONDS INTERVAL`.

At its end it prints its goodput: the time of the steps that were kept, over all the time since its first step.
The faults are spread evenly over the second between two saves, so that they undo half a second each on average.
"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

from prefect_trainer import node

seconds, interval = map(float, sys.argv[1:])
faults = seconds // interval
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
state = {"step": 0, "kept": 0.0, "began": time.time()}
if folder := node.latest_checkpoint():
    state = torch.load(folder / "state.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
attempt, rank, saved_at = int(os.environ["TRAINER_ATTEMPT"]), dist.get_rank(), time.time()
fault_at = float("inf")
is_over = False
if rank == 0 and attempt > 1:
    print(f"back={time.time()};", flush=True)
while not is_over:
    started = time.time()
    optimizer.zero_grad()
    model(torch.randn(256, 256)).square().mean().backward()
    optimizer.step()
    time.sleep(0.02)  # as for a GPU
    news = torch.tensor([started > state["began"] + seconds, time.time() > fault_at])
    dist.broadcast(news, 0)
    is_over, is_fault_due = news.tolist()
    state["step"] += 1
    state["kept"] += time.time() - started
    if rank == 0 and started > saved_at + 1:
        saved_at, saving_since = started, time.time()
        with node.checkpoint(state["step"], writers=1) as folder:
            torch.save(state | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "state.pt")
        print(f"saving={time.time() - saving_since};", flush=True)
        if started > state["began"] + attempt * interval - 2 and attempt <= faults:
            fault_at = min(fault_at, time.time() + (attempt - 0.5) / faults)
    if rank == 1 and is_fault_due:
        print(f"killed={time.time()};", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
if rank == 0:
    print(f"goodput={state['kept'] / (time.time() - state['began'])};", flush=True)
dist.barrier()
dist.destroy_process_group()
os._exit(0)
