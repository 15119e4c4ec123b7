"""Nodes as the pods of Indexed Jobs, with no operator."""

from prefect_trainer.engines.kubernetes.engine import KubernetesEngine
from prefect_trainer.spec.kubernetes import KubernetesSettings
from prefect_trainer.transports.kubernetes import log_in


def connect(settings: KubernetesSettings) -> KubernetesEngine:
    return KubernetesEngine(log_in(settings.kubeconfig, settings.context, settings.namespace), settings)
