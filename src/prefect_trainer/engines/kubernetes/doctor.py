"""What `doctor` finds of a cluster."""

from __future__ import annotations

from prefect_trainer._remote.store.addresses import is_store
from prefect_trainer.engines.base import Finding
from prefect_trainer.engines.kubernetes.api import Api, Refused
from prefect_trainer.engines.kubernetes.settings import KubernetesSettings

_CHECK = "storage_claim"


def examine_claim(api: Api, settings: KubernetesSettings) -> Finding:
    name = settings.storage_claim
    if not name and is_store(settings.output_root or ""):
        return Finding(check=_CHECK, found="none; outputs go to the store")
    if not name:
        remedy = "Without one, or an `output` in S3, a job's nodes share no files and cannot save checkpoints."
        return Finding(check=_CHECK, status="warning", found="none", remedy=remedy)
    try:
        claim = api.find("GET", api.path("persistentvolumeclaims", name))
    except Refused as error:
        return Finding(check=_CHECK, status="warning", found=f"{name} cannot be looked at", remedy=str(error))
    if not claim:
        remedy = "Create that PersistentVolumeClaim, or correct the backend's `storage_claim` or `namespace`."
        return Finding(check=_CHECK, status="failed", found=f"{api.namespace} has no claim {name}", remedy=remedy)
    modes = claim["spec"]["accessModes"]
    found = f"{name}: {claim['status']['phase']}, {', '.join(modes)}"
    if "ReadWriteMany" not in modes:
        remedy = "Pods on several machines cannot all write to it. For such jobs, use a claim that is ReadWriteMany."
        return Finding(check=_CHECK, status="warning", found=found, remedy=remedy)
    return Finding(check=_CHECK, found=found)
