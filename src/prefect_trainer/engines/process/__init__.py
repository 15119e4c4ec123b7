"""Nodes as local processes."""

from prefect_trainer.engines.process.settings import ProcessSettings
from prefect_trainer.engines.registry import Registration

ENGINE = Registration(
    ProcessSettings,
    connect=f"{__name__}.engine:ProcessEngine",
    names={"process": {}},
    block="prefect_trainer.blocks:ProcessBackend",
    usual=("process",),
    order=1,
)
