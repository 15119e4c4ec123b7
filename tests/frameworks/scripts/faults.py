"""What befalls the first attempt of the scripts here: FAULT is `WHAT STAGE STEP`."""

import os
import signal
import time

import torch


def is_due(what, stage, step):
    return os.environ.get("FAULT") == f"{what} {stage} {step}" and os.environ["TRAINER_ATTEMPT"] == "1"


def befall(stage, step):
    if is_due("kill", stage, step) and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    if is_due("stop", stage, step) and os.environ["RANK"] == "1":
        from prefect_trainer import node

        os.kill(os.getppid(), signal.SIGTERM)
        while not node.should_stop():
            time.sleep(0.01)


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))


def rows(count):
    return list(torch.randn(count, 4, generator=torch.Generator().manual_seed(0)))


def print_weights(model):
    print("weights", [weight.flatten().tolist() for weight in model.parameters()])
