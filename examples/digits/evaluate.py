"""Scores the saved weights on the digits that were held out."""

from pathlib import Path

import torch
from model import build_model, read_digits

from prefect_trainer import node

if __name__ == "__main__":
    model = build_model()
    model.load_state_dict(torch.load("weights/model.pt", weights_only=True))
    images, labels = read_digits(Path("splits/digits/test.csv"))
    with torch.no_grad():
        node.report(accuracy=(model(images).argmax(dim=1) == labels).double().mean())
