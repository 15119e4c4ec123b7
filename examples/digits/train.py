"""Trains the CNN with DistributedDataParallel. It resumes to the same weights, and saves when asked to stop."""

import argparse
import hashlib
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from model import build_model, read_digits
from torch.nn.parallel import DistributedDataParallel

from prefect_trainer import node

BATCH = 64  # over all ranks


def train(data: Path, epochs: int, lr: float, device: torch.device) -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    images, labels = (tensor.to(device) for tensor in read_digits(data / "train.csv"))
    torch.manual_seed(0)
    model = build_model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9, weight_decay=5e-4)
    done = 0
    if folder := node.latest_checkpoint():
        saved = torch.load(folder / "state.pt", map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epochs"]
    parallel = DistributedDataParallel(model)

    steps = len(labels) // BATCH
    for epoch in range(done, epochs):
        # The order depends on the epoch alone, so a resumed run sees the same batches.
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
        losses = []
        for step, batch in enumerate(order[: steps * BATCH].view(steps, BATCH), start=epoch * steps + 1):
            optimizer.param_groups[0]["lr"] = lr * min(
                step / steps, (1 + math.cos(math.pi * step / (epochs * steps))) / 2
            )
            mine = batch[rank::world]
            loss = torch.nn.functional.cross_entropy(parallel(images[mine]), labels[mine])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            node.report(step=step, total=epochs * steps, loss=loss)
            losses.append(loss.detach())
        if rank == 0:
            node.report(step=step, total=epochs * steps, epoch_loss=torch.stack(losses).mean())
            print(f"epoch {epoch + 1}/{epochs}: loss {loss:.4f}")
            with node.checkpoint(step, writers=1) as folder:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epochs": epoch + 1}
                torch.save(state, folder / "state.pt")
        # Ranks hear of a stop at different moments, and must leave together.
        stop = torch.tensor(int(node.should_stop()), device=device)
        dist.all_reduce(stop)
        if stop:
            return

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    print(f"weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")
    if rank == 0:
        torch.save(model.cpu().state_dict(), node.output_dir() / "model.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, default="data")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--lr", type=float, default=0.05)
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(options.data, options.epochs, options.lr, torch.device("cuda" if on_gpu else "cpu"))
    dist.barrier()
    dist.destroy_process_group()
