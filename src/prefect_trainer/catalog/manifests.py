"""Kubeflow's TrainingRuntime and ClusterTrainingRuntime, as a `Runtime`.

What a job could not work without makes the runtime `unsupported`. Other settings with no counterpart become a warning.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from prefect_trainer.catalog.references import substitute
from prefect_trainer.node import launchers
from prefect_trainer.spec.documents import is_null
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.model import explain
from prefect_trainer.spec.runtime import Runtime

KINDS = ("TrainingRuntime", "ClusterTrainingRuntime")
KUBEFLOW_FOLDER = "manifests/base/runtimes"

_LAUNCHERS = {policy: name for name in launchers.names() if (policy := launchers.get(name).kubeflow_policy)}
_INITIALIZERS = {"dataset-initializer": "dataset", "model-initializer": "model"}
_RESOURCES = {"cpu": "cpus", "memory": "memory", "nvidia.com/gpu": "gpus"}
_FIELDS = {
    "metadata.labels['jobset.sigs.k8s.io/jobset-name']": "${TRAINER_JOB_ID}",
    "metadata.annotations['batch.kubernetes.io/job-completion-index']": "${TRAINER_NODE_RANK}",
}


def runtime_from_manifest(manifest: Mapping[str, Any]) -> Runtime:
    name = _at(manifest, "metadata.name", str)
    try:
        return _Translation(manifest).runtime(name)
    except ValidationError as error:
        raise InvalidJob(explain(error, name)) from None
    except InvalidJob as error:
        raise InvalidJob(f"{name}: {error}") from None


class _Translation:
    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self._manifest = manifest
        self._obstacles: list[str] = []
        self._left_out: list[str] = []

    def runtime(self, name: str) -> Runtime:
        if not name:
            raise InvalidJob("metadata.name: missing")
        policy = _at(self._manifest, "spec.mlPolicy", dict)
        pods = {_step(job): _at(job, "template.spec.template.spec", dict) for job in self._jobs()}
        pod = pods.pop("trainer", None) or pods.pop("node", {})
        containers = _at(pod, "containers", list)
        if not containers:
            raise InvalidJob("spec.template.spec.replicatedJobs: has no job named node, with a container")
        container = next((item for item in containers if _at(item, "name", str) == "node"), containers[0])
        launcher, env = self._launcher(policy), self._env(container)
        defaults = {
            "nodes": policy.get("numNodes"),
            "processes_per_node": self._processes(policy),
            "resources": self._resources(container),
            "inputs": self._inputs(pods),
        }
        command = self._command(container, env)
        self._note_the_rest(pod, container)
        framework = _at(self._manifest, "metadata.labels", dict).get("trainer.kubeflow.org/framework")
        left_out = ", ".join(dict.fromkeys(self._left_out))
        return Runtime.model_validate(
            {
                "name": name,
                "launcher": launcher,
                "image": container.get("image"),
                "description": f"Kubeflow's runtime for {framework}." if framework else "A Kubeflow runtime.",
                "command": command,
                "env": env,
                "defaults": {field: value for field, value in defaults.items() if value and not is_null(value)},
                "unsupported": launchers.get(launcher).unsupported or "; ".join(self._obstacles),
                "warnings": [f"its manifest's {left_out} will not be applied"] if left_out else [],
            }
        )

    def _jobs(self) -> list[Any]:
        jobs: list[Any] = _at(self._manifest, "spec.template.spec.replicatedJobs", list)
        return jobs

    def _launcher(self, policy: dict[str, Any]) -> str:
        kinds = [kind for kind in policy if kind != "numNodes"]
        self._obstacles += [f"it needs mlPolicy.{kind}" for kind in kinds if kind not in _LAUNCHERS]
        return next((_LAUNCHERS[kind] for kind in kinds if kind in _LAUNCHERS), "plain")

    def _processes(self, policy: dict[str, Any]) -> int | None:
        torch = dict(_at(policy, "torch", dict))
        count = str(torch.pop("numProcPerNode", "auto"))
        self._left_out += [f"mlPolicy.torch.{name}" for name in torch]
        if not count.isdecimal() and count not in ("auto", "gpu"):
            self._left_out.append("mlPolicy.torch.numProcPerNode")
        return int(count) if count.isdecimal() else None

    def _env(self, container: dict[str, Any]) -> dict[str, str]:
        env: dict[str, str] = {}
        for variable in _at(container, "env", list):
            name, field = _at(variable, "name", str), _at(variable, "valueFrom.fieldRef.fieldPath", str)
            if "valueFrom" in variable and field not in _FIELDS:
                self._obstacles.append(f"its variable {name} comes from the cluster (valueFrom)")
            else:
                env[name] = _FIELDS.get(field) or substitute(_at(variable, "value", str), env)
        return env

    def _command(self, container: dict[str, Any], env: dict[str, str]) -> list[str]:
        command, args = _at(container, "command", list), _at(container, "args", list)
        if not command:
            self._left_out += ["args"] * bool(args)
            return []
        # Kubeflow's controller points this flag at the first node; left as it is, each node would train alone.
        head = "--rdzv_endpoint=${TRAINER_HEAD_HOST}:${TRAINER_HEAD_PORT}"
        words = [substitute(str(word), env) for word in (*command, *args)]
        return [re.sub(r"^--rdzv[-_]endpoint=(localhost|127\.0\.0\.1)(:\d+)?$", head, word) for word in words]

    def _resources(self, container: dict[str, Any]) -> dict[str, str]:
        asked = _at(container, "resources.requests", dict) | _at(container, "resources.limits", dict)
        self._left_out += [f"resource {name}" for name in asked if name not in _RESOURCES]
        return {_RESOURCES[name]: str(amount) for name, amount in asked.items() if name in _RESOURCES}

    def _inputs(self, pods: dict[str, dict[str, Any]]) -> dict[str, str]:
        inputs = {}
        for step, pod in pods.items():
            variables = [item for container in _at(pod, "containers", list) for item in _at(container, "env", list)]
            env = {_at(item, "name", str): _at(item, "value", str) for item in variables}
            uri = env.get("STORAGE_URI", "")
            if step not in _INITIALIZERS:
                self._obstacles.append(f"it needs its job {step}")
            elif "CACHE_IMAGE" in env:
                self._obstacles.append("it needs Kubeflow's data cache")
            elif uri:
                name = _INITIALIZERS[step]
                inputs[name] = re.sub("^hf://(?!datasets/)", "hf://datasets/", uri) if name == "dataset" else uri
        return inputs

    def _note_the_rest(self, pod: dict[str, Any], container: dict[str, Any]) -> None:
        if len(pod["containers"]) > 1 or pod.get("initContainers"):
            self._obstacles.append("its nodes have more than one container")
        mounts = [_at(mount, "mountPath", str) for mount in _at(container, "volumeMounts", list)]
        # Every node has these two.
        self._left_out += [f"volume at {path}" for path in mounts if not re.match("/workspace|/dev/shm$", path)]
        read = ("name", "image", "command", "args", "env", "resources", "volumeMounts", "containers", "volumes")
        spec = _at(self._manifest, "spec", dict)
        self._left_out += [name for name in (*spec, *pod, *container) if name not in (*read, "mlPolicy", "template")]


def _step(job: Any) -> str:
    labels = _at(job, "template.metadata.labels", dict)
    return str(labels.get("trainer.kubeflow.org/trainjob-ancestor-step") or _at(job, "name", str))


def _at(value: Any, path: str, kind: type) -> Any:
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
