"""Nodes as the tasks of a Slurm allocation."""

from prefect_trainer.engines.registry import Registration
from prefect_trainer.engines.slurm.settings import SlurmSettings

ENGINE = Registration(
    SlurmSettings,
    connect=f"{__name__}.engine:SlurmEngine",
    names={"slurm": {}},
    pattern=("slurm:LOGIN", "login"),
    block="prefect_trainer.blocks:SlurmBackend",
    runs_images=True,
    runs_bare=True,
    local_output=False,
    local_nodes=False,
    order=5,
)
