"""Reserving this machine's GPUs, among all of its processes and users."""

from __future__ import annotations

import os

from prefect_trainer._remote.common import machine
from prefect_trainer._remote.common.gpu_locks import FOLDER
from prefect_trainer.engines.base import Gpus, Waiting
from prefect_trainer.engines.common import gpus
from prefect_trainer.engines.common.placement import Placement
from prefect_trainer.engines.common.reservations import GpuSnapshot
from prefect_trainer.engines.process.runtime import ThisMachine
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import InvalidJob, SetupError


def check(plan: Plan) -> None:
    """Refuse a job that this machine can never run."""
    if not gpus.wants_gpus(plan):
        return
    if any(group.resources.gpus and "CUDA_VISIBLE_DEVICES" in group.env for group in plan.groups):
        raise InvalidJob("env: CUDA_VISIBLE_DEVICES is set for each node. Name GPUs in resources.gpus instead.")
    there, allowed = machine.allowed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    narrowed = "" if allowed is None else f" Only those in CUDA_VISIBLE_DEVICES={allowed!r} count."
    if not there:
        raise InvalidJob(f"resources.gpus: nvidia-smi is missing, or lists no GPU on this machine.{narrowed}")
    try:
        gpus.assign(plan, there, there)
    except SetupError as error:
        raise InvalidJob(f"{error}{narrowed}") from None


def reserve(plan: Plan, there: list[str]) -> Gpus | Waiting:
    try:
        while True:
            snapshot = GpuSnapshot(plan, {ThisMachine(): there})
            if not (assigned := gpus.assign(plan, there, snapshot.offers[0].usable)):
                return snapshot.queue()
            if snapshot.take({node: Placement(ThisMachine.name, each) for node, each in assigned.items()}):
                return assigned
    except OSError as error:
        raise SetupError(f"resources.gpus: GPUs are reserved in {FOLDER}, which cannot be used: {error}") from None
