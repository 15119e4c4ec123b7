"""Nodes as the pods of Indexed Jobs, with no operator."""

from prefect_trainer.engines.registry import Registration
from prefect_trainer.spec.kubernetes import KubernetesSettings

ENGINE = Registration(
    KubernetesSettings,
    connect=f"{__name__}.engine:KubernetesEngine",
    names={"kubernetes": {}},
    block="prefect_trainer.blocks:KubernetesBackend",
    runs_images=True,
    local_output=False,
    local_nodes=False,
    order=3,
)
