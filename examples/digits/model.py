"""The network and its data format, for both training and evaluation."""

from pathlib import Path

import torch
from torch import nn


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.GroupNorm(4, 16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.GroupNorm(4, 32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def read_digits(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row is a label and then 8 x 8 pixels from 0 to 16."""
    rows = torch.tensor([[int(cell) for cell in line.split(",")] for line in path.read_text().splitlines()])
    return rows[:, 1:].reshape(-1, 1, 8, 8) / 16, rows[:, 0]
