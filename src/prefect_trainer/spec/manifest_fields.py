"""What Kubeflow's runtimes and jobs have in common."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from prefect_trainer.spec.documents import is_null
from prefect_trainer.spec.errors import InvalidJob

RESOURCES = {"cpu": "cpus", "memory": "memory", "nvidia.com/gpu": "gpus"}
FIELD_REFERENCES = {
    "metadata.labels['jobset.sigs.k8s.io/jobset-name']": "${TRAINER_JOB_ID}",
    "metadata.annotations['batch.kubernetes.io/job-completion-index']": "${TRAINER_NODE_RANK}",
}


def input_source(name: str, uri: str) -> str:
    """Turn an initializer's URI into an input's source.

    For Kubeflow, a data set's hf:// address does not say that it is one.
    """
    return re.sub("^hf://(?!datasets/)", "hf://datasets/", uri) if name == "dataset" else uri


def at(value: Any, path: str, kind: type) -> Any:
    """Return the value at a dotted path, checked to be a `kind`, or an empty `kind` if there is none."""
    for key in path.split("."):
        if not isinstance(value, Mapping):
            raise InvalidJob(f"{path}: expected a mapping that holds {key}")
        value = value.get(key)
        if is_null(value):
            return kind()
    if not isinstance(value, str | int | float if kind is str else kind):
        raise InvalidJob(f"{path}: expected {'text' if kind is str else 'a list' if kind is list else 'a mapping'}")
    return kind(value)


def refuse_typos(part: Mapping[Any, Any], where: str, known: Collection[str]) -> None:
    """Refuse a field whose name is nearly one of `known`: it is a typo, and the job would not be as intended."""
    spellings = {name.lower(): name for name in known}
    for name in part:
        if name not in known and (close := difflib.get_close_matches(str(name).lower(), spellings, 1, 0.85)):
            raise InvalidJob(f"{where}.{name}: unknown field. Did you mean {spellings[close[0]]}?".lstrip("."))


def resources_of(resources: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return what a container's `resources` ask for. Nothing that may have meant GPUs is ignored."""
    refuse_typos(resources, where, ("requests", "limits"))
    if unknown := [name for name in resources if name not in ("requests", "limits", "claims")]:
        raise InvalidJob(f"{where}.{unknown[0]}: unknown field. Put it under `limits`.")
    asked: dict[str, Any] = at(resources, "requests", dict) | at(resources, "limits", dict)
    refuse_typos(asked, where, RESOURCES)
    if others := [name for name in asked if name not in RESOURCES and re.search("gpu|mig-", str(name), re.IGNORECASE)]:
        raise InvalidJob(
            f"{where}.{others[0]}: ask for GPUs as nvidia.com/gpu. For another kind, also set the Kubernetes "
            "backend's `gpu_resource`."
        )
    return asked
