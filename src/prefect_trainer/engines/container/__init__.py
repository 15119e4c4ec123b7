"""Nodes as Docker or Podman containers."""

from prefect_trainer.engines.container.engine import ContainerEngine
from prefect_trainer.spec.backends import ContainerSettings
from prefect_trainer.transports.containers.detection import find_api


def connect(settings: ContainerSettings) -> ContainerEngine:
    return ContainerEngine(find_api(settings), settings)
