"""Nodes as local processes."""

from prefect_trainer.engines.registry import Registration
from prefect_trainer.spec.backends import ProcessSettings

ENGINE = Registration(
    ProcessSettings,
    connect=f"{__name__}.engine:ProcessEngine",
    names={"process": {}},
    block="prefect_trainer.blocks:ProcessBackend",
    usual=("process",),
    order=1,
)
