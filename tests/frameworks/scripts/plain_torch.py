"""Plain DDP, with one snapshot file that it overwrites and finds by itself."""

import os

import faults
import torch
from torch import distributed

distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(faults.network())
optimizer, done = torch.optim.Adam(model.parameters(), lr=0.1), 0
if os.path.exists("snapshot.pt"):
    weights, moments, done = torch.load("snapshot.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for step in range(done + 1, 11):
    faults.befall(1, step)
    torch.manual_seed(step * 10 + distributed.get_rank())
    row = torch.randn(2, 4)
    loss = (model(row) - row.sum(dim=1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} of 10: loss {loss.item()}")
    if step % 5 == 0 and distributed.get_rank() == 0:
        torch.save((model.state_dict(), optimizer.state_dict(), step), "snapshot.pt")
    distributed.barrier()
faults.print_weights(model)
distributed.destroy_process_group()
