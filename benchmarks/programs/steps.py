"""Trains a small network, and reports its loss at every step: by `node.report`, or by hand with `print`."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

WARM_UP = 10
steps, how = int(sys.argv[1]), sys.argv[2]
if how == "report":
    from prefect_trainer.node import report
else:

    def report(step, total, loss):
        print(f"step {step} of {total}: loss {loss}")


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
torch.manual_seed(dist.get_rank())
inputs = torch.randn(512, 256)
for step in range(-WARM_UP, steps):
    if step == 0:
        began = time.perf_counter()
    loss = (model(inputs) - inputs[:, :1]).square().mean()
    gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
    dist.all_reduce(gradient)
    with torch.no_grad():
        weights = nn.utils.parameters_to_vector(model.parameters()) - 0.01 * gradient
        nn.utils.vector_to_parameters(weights, model.parameters())
    report(step=step + WARM_UP + 1, total=steps + WARM_UP, loss=loss.item())
print(f"rate={steps / (time.perf_counter() - began)}; weights={weights.double().sum().item()};", flush=True)
dist.destroy_process_group()
os._exit(0)
