"""All-reduces in a loop. With `raise` the last rank fails, and with `wait` the first attempt waits to be killed."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in itertools.count():
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    if step == 0:
        os.write(1, f"sum={total.item()}; first_step={time.time()};\n".encode())
    if step == 10 and sys.argv[1] == "raise" and dist.get_rank() == dist.get_world_size() - 1:
        os.write(1, f"failed={time.time()};\n".encode())
        raise ValueError("on purpose")
    if sys.argv[1] == "wait" and os.environ["TRAINER_ATTEMPT"] != "1":
        break
    time.sleep(0.02)
dist.destroy_process_group()
os._exit(0)
