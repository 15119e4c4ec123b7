"""The runtimes that need no catalog."""

from __future__ import annotations

from prefect_trainer.spec.runtime import Runtime

_TORCH_IMAGE = "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"

BUILT_IN = (
    Runtime(name="torch-distributed", launcher="torchrun", image=_TORCH_IMAGE, description="PyTorch, under torchrun."),
    Runtime(
        name="torch-direct",
        launcher="torch-direct",
        image=_TORCH_IMAGE,
        description="PyTorch with torchrun's variables but no torchrun, which starts sooner.",
    ),
    Runtime(name="plain", launcher="plain", image="python:3.12-slim", description="Processes that know their rank."),
)
