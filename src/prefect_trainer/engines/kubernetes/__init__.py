"""Nodes as the pods of Indexed Jobs, with no operator."""

from prefect_trainer.engines.kubernetes.settings import KubernetesSettings
from prefect_trainer.engines.registry import Registration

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
