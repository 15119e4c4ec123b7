"""Nodes on plain machines, which are reached by SSH."""

from prefect_trainer.engines.registry import Registration
from prefect_trainer.engines.ssh.settings import SSHSettings

ENGINE = Registration(
    SSHSettings,
    connect=f"{__name__}.engine:SSHEngine",
    names={},
    pattern=("ssh:HOST,HOST", "hosts"),
    block="prefect_trainer.blocks:SSHBackend",
    runs_images=True,
    runs_bare=True,
    local_output=False,
    local_nodes=False,
    order=4,
)
