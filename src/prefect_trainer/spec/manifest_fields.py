"""What Kubeflow's runtimes and jobs have in common."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from prefect_trainer.spec.documents import is_null
from prefect_trainer.spec.errors import InvalidJob

RESOURCES = {"cpu": "cpus", "memory": "memory", "nvidia.com/gpu": "gpus"}
FIELD_REFERENCES = {
    "metadata.labels['jobset.sigs.k8s.io/jobset-name']": "${TRAINER_JOB_ID}",
    "metadata.annotations['batch.kubernetes.io/job-completion-index']": "${TRAINER_NODE_RANK}",
}


def input_source(name: str, uri: str) -> str:
    """For Kubeflow, a data set's hf:// address does not say that it is one."""
    return re.sub("^hf://(?!datasets/)", "hf://datasets/", uri) if name == "dataset" else uri


def at(value: Any, path: str, kind: type) -> Any:
    """What lies at a dotted path, or an empty `kind`."""
    for key in path.split("."):
        if not isinstance(value, Mapping):
            raise InvalidJob(f"{path}: expected a mapping that holds {key}")
        value = value.get(key)
        if is_null(value):
            return kind()
    if not isinstance(value, str | int | float if kind is str else kind):
        raise InvalidJob(f"{path}: expected {'text' if kind is str else 'a list' if kind is list else 'a mapping'}")
    return kind(value)
