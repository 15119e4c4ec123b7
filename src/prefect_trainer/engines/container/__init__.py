"""Nodes as Docker or Podman containers."""

from prefect_trainer.engines.container.detection import find_api
from prefect_trainer.engines.container.engine import ContainerEngine
from prefect_trainer.spec.backends import ContainerSettings


def connect(settings: ContainerSettings) -> ContainerEngine:
    return ContainerEngine(find_api(settings), settings)
