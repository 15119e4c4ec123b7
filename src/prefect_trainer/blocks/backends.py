"""The backend blocks. They inherit their fields from each engine's settings."""

from __future__ import annotations

from prefect.blocks.core import Block

from prefect_trainer.blocks.forms import FormFields
from prefect_trainer.blocks.links import DOCUMENTATION, logo
from prefect_trainer.engines.container.settings import ContainerSettings
from prefect_trainer.engines.kubernetes.settings import KubernetesSettings
from prefect_trainer.engines.process.settings import ProcessSettings
from prefect_trainer.engines.slurm.settings import SlurmSettings
from prefect_trainer.engines.ssh.settings import SSHSettings


class ProcessBackend(FormFields, Block, ProcessSettings):
    """Runs a training job's nodes as processes on the machine that runs the flow."""

    _block_type_name = "Process Backend"
    _block_type_slug = "process-backend"
    _logo_url = logo("process")
    _documentation_url = DOCUMENTATION


class ContainerBackend(FormFields, Block, ContainerSettings):
    """Runs each of a training job's nodes in a Docker or Podman container."""

    _block_type_name = "Container Backend"
    _block_type_slug = "container-backend"
    _logo_url = logo("docker")
    _documentation_url = DOCUMENTATION


class KubernetesBackend(FormFields, Block, KubernetesSettings):
    """Runs each of a training job's nodes in a pod."""

    _block_type_name = "Kubernetes Backend"
    _block_type_slug = "kubernetes-backend"
    _logo_url = logo("kubernetes")
    _documentation_url = DOCUMENTATION


class SSHBackend(FormFields, Block, SSHSettings):
    """Runs a training job's nodes on plain machines, which are reached with your own `ssh`."""

    _block_type_name = "SSH Backend"
    _block_type_slug = "ssh-backend"
    _logo_url = logo("process")
    _documentation_url = DOCUMENTATION


class SlurmBackend(FormFields, Block, SlurmSettings):
    """Runs a training job's nodes in a Slurm allocation, from the login node or over SSH to it."""

    _block_type_name = "Slurm Backend"
    _block_type_slug = "slurm-backend"
    _logo_url = logo("process")
    _documentation_url = DOCUMENTATION
