"""Nodes as Docker or Podman containers."""

from prefect_trainer.engines.container.settings import ContainerSettings
from prefect_trainer.engines.registry import Registration

ENGINE = Registration(
    ContainerSettings,
    connect=f"{__name__}.engine:ContainerEngine",
    names={"container": {}, "docker": {"engine": "docker"}, "podman": {"engine": "podman"}},
    block="prefect_trainer.blocks:ContainerBackend",
    runs_images=True,
    usual=("docker", "podman"),
    order=2,
)
