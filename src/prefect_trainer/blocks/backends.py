"""The backend blocks. Their fields are in `spec.backends`."""

from __future__ import annotations

from prefect.blocks.core import Block

from prefect_trainer.spec.backends import ContainerSettings, ProcessSettings


class ProcessBackend(Block, ProcessSettings):
    """Runs a job's nodes as processes on the machine that runs the flow."""

    _block_type_name = "Process Backend"
    _block_type_slug = "process-backend"


class ContainerBackend(Block, ContainerSettings):
    """Runs each of a job's nodes in a Docker or Podman container."""

    _block_type_name = "Container Backend"
    _block_type_slug = "container-backend"
