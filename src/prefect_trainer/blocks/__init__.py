"""Prefect blocks: where jobs run, and the runtimes that they can name."""

from prefect_trainer.blocks.backends import (
    ContainerBackend,
    KubernetesBackend,
    ProcessBackend,
    SlurmBackend,
    SSHBackend,
)
from prefect_trainer.blocks.catalog import RuntimeCatalog
from prefect_trainer.spec.runtime import Runtime

__all__ = [
    "ContainerBackend",
    "KubernetesBackend",
    "ProcessBackend",
    "Runtime",
    "RuntimeCatalog",
    "SSHBackend",
    "SlurmBackend",
]
