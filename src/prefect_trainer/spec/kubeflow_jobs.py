"""Kubeflow's TrainJob, PyTorchJob, TFJob and MPIJob as a job's fields.

What a job could not work without is refused. Any other field with no counterpart is named in a warning.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from prefect_trainer.spec.documents import is_null
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.manifest_fields import (
    FIELD_REFERENCES,
    RESOURCES,
    at,
    input_source,
    refuse_typos,
    resources_of,
)
from prefect_trainer.spec.references import Substitution

# For each of the older kinds: the runtime, where its replicas are, and their roles in order.
_OPERATORS = {
    "PyTorchJob": ("torch-distributed", "pytorchReplicaSpecs", {"master": "master", "worker": "worker"}),
    "TFJob": (
        "tensorflow-distributed",
        "tfReplicaSpecs",
        {"chief": "chief", "master": "chief", "worker": "worker", "ps": "ps", "evaluator": "evaluator"},
    ),
    "MPIJob": ("mpi", "mpiReplicaSpecs", {"launcher": "launcher", "worker": "worker"}),
}
KINDS = ("TrainJob", *_OPERATORS)
_RUNTIME_KINDS = ("TrainingRuntime", "ClusterTrainingRuntime")
_USUAL_RESTARTS = 6  # Kubernetes' own back-off limit
Fields = dict[str, Any]


@dataclass
class Translation:
    fields: Fields
    warnings: list[str] = field(default_factory=list)
    runtimes: list[Fields] = field(default_factory=list)  # the manifests of those that came with it


def is_manifest(document: object) -> bool:
    return isinstance(document, Mapping) and "kind" in document and "apiVersion" in document


def translate(documents: list[Any]) -> Translation:
    kinds = [at(document, "kind", str) for document in documents]
    if len(jobs := [each for each, kind in zip(documents, kinds, strict=True) if kind in KINDS]) != 1:
        raise InvalidJob(f"kind: expected one of {', '.join(KINDS)}, found {' and '.join(kinds)}")
    reader = _Reader()
    fields = reader.job(jobs[0])
    left_out = [*reader.left_out, *(f"the {kind}" for kind in kinds if kind not in (*KINDS, *_RUNTIME_KINDS))]
    warnings = [f"Of the manifest, this is not applied: {', '.join(dict.fromkeys(left_out))}."] if left_out else []
    runtimes = [each for each, kind in zip(documents, kinds, strict=True) if kind in _RUNTIME_KINDS]
    return Translation(_given(fields), warnings, runtimes)


class _Reader:
    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._mounts: dict[str, list[str]] = {}  # by role

    def job(self, manifest: Fields) -> Fields:
        self._note(at(manifest, "metadata", dict), "metadata", "name generateName labels")
        self._note(manifest, "", "apiVersion kind metadata spec status")
        name = at(manifest, "metadata.name", str) or at(manifest, "metadata.generateName", str).rstrip("-")
        spec, kind = at(manifest, "spec", dict), manifest["kind"]
        own = self._train_job(spec) if kind == "TrainJob" else self._with_replicas(kind, spec)
        return {"name": name, "labels": at(manifest, "metadata.labels", dict), "code": False, **own}

    def _train_job(self, spec: Fields) -> Fields:
        self._note(spec, "spec", "runtimeRef trainer initializer activeDeadlineSeconds")
        if not (runtime := at(spec, "runtimeRef.name", str)):
            raise InvalidJob("spec.runtimeRef.name: missing")
        trainer, inputs = at(spec, "trainer", dict), {}
        self._note(trainer, "spec.trainer", "image command args env numNodes numProcPerNode resourcesPerNode")
        for name in at(spec, "initializer", dict):
            self._note(at(spec, f"initializer.{name}", dict), f"spec.initializer.{name}", "storageUri")
            inputs[name] = input_source(name, at(spec, f"initializer.{name}.storageUri", str))
        env = self._env(trainer, "spec.trainer", substitution := Substitution())
        command, args = ([substitution.of(str(word)) for word in at(trainer, key, list)] for key in ("command", "args"))
        return {
            "runtime": runtime,
            "image": trainer.get("image"),
            "command": command and command + args,
            "args": [] if command else args,
            "env": env,
            "nodes": trainer.get("numNodes"),
            "processes_per_node": self._processes(trainer, "numProcPerNode", "spec.trainer"),
            "resources": self._resources(at(trainer, "resourcesPerNode", dict), "spec.trainer.resourcesPerNode"),
            "inputs": _given(inputs),
            "timeout": spec.get("activeDeadlineSeconds"),
        }

    def _with_replicas(self, kind: str, spec: Fields) -> Fields:
        runtime, key, names = _OPERATORS[kind]
        per_node = "slotsPerWorker" if kind == "MPIJob" else "nprocPerNode"
        self._note(spec, "spec", f"{key} {per_node} runPolicy elasticPolicy mpiImplementation sshAuthMountPath")
        self._note(policy := at(spec, "runPolicy", dict), "spec.runPolicy", "backoffLimit activeDeadlineSeconds")
        if at(spec, "mpiImplementation", str) not in ("", "OpenMPI"):
            raise InvalidJob(f"spec.mpiImplementation: only OpenMPI can be launched, not {spec['mpiImplementation']}")
        given = {name.lower(): (f"spec.{key}.{name}", each) for name, each in at(spec, key, dict).items()}
        for where, _ in (found for name, found in given.items() if name not in names):
            raise InvalidJob(f"{where}: a {kind}'s replicas are {', '.join(names)}")
        given = {name: given[name] for name in names if name in given and at(given[name][1], "replicas", str) != "0"}
        if not given:
            raise InvalidJob(f"spec.{key}: names no replicas")
        roles = {
            names[name]: self._role(*found, runs=kind != "MPIJob" or name == "launcher")
            for name, found in given.items()
        }
        if len({tuple(mounts) for mounts in self._mounts.values() if mounts}) > 1:
            raise InvalidJob(
                f"spec.{key}: its replicas have different volumeMounts, and a job's nodes all have the same"
            )
        restarts = any(at(each, "restartPolicy", str) not in ("", "Never") for _, each in given.values())
        fields: Fields = {"runtime": runtime, "processes_per_node": self._processes(spec, per_node, "spec")}
        fields |= {"mounts": max(self._mounts.values()), "timeout": policy.get("activeDeadlineSeconds")}
        fields |= {"retries": policy.get("backoffLimit", _USUAL_RESTARTS if restarts else 0)}
        if kind == "MPIJob":
            if not (launcher := roles.get("launcher")):
                raise InvalidJob(f"spec.{key}: has no Launcher, whose command says what runs")
            worker = roles.get("worker", launcher)
            env = launcher.get("env", {}) | worker.get("env", {})
            return (
                fields
                | worker
                | {"command": launcher["command"], "env": env, "processes_per_node": fields["processes_per_node"] or 1}
            )
        return fields | self._elastic(at(spec, "elasticPolicy", dict), roles)

    def _elastic(self, policy: Fields, roles: dict[str, Fields]) -> Fields:
        if not policy:
            return {"roles": roles}
        if len(roles) > 1:
            raise InvalidJob("spec.elasticPolicy: an elastic job has only Worker replicas")
        self._note(policy, "spec.elasticPolicy", "minReplicas maxRestarts rdzvBackend nProcPerNode")
        (role,) = roles.values()
        meeting = {"PET_RDZV_ENDPOINT": "${TRAINER_HEAD_HOST}:${TRAINER_HEAD_PORT}", "PET_RDZV_ID": "${TRAINER_JOB_ID}"}
        own = {"min_nodes": policy.get("minReplicas"), "retries": policy.get("maxRestarts")}
        own["processes_per_node"] = policy.get("nProcPerNode")
        return role | _given(own) | {"env": meeting | role.get("env", {})}

    def _role(self, where: str, replica: Fields, runs: bool) -> Fields:
        """Translate a replica spec into a role's fields. `runs` is false for an MPIJob's workers, which run nothing."""
        self._note(replica, where, "replicas restartPolicy template")
        self._note(at(replica, "template", dict), f"{where}.template", "spec")
        pod, where = at(replica, "template.spec", dict), f"{where}.template.spec"
        if len(containers := at(pod, "containers", list)) != 1 or at(pod, "initContainers", list):
            raise InvalidJob(f"{where}: a node is one container, with no initContainers")
        self._note(pod, where, "containers volumes restartPolicy")
        container, where = containers[0], f"{where}.containers.0"
        self._note(container, where, "name image command args env resources volumeMounts workingDir ports")
        if "envFrom" in container:
            raise InvalidJob(f"{where}.envFrom: it comes from the cluster. Use the job's `env` or `secrets`.")
        if runs and not at(container, "command", list):
            raise InvalidJob(f"{where}.command: missing. An image's own ENTRYPOINT is not run, so write it there.")
        env = self._env(container, where, substitution := Substitution())
        command = [
            substitution.of(str(word)) for word in (*at(container, "command", list), *at(container, "args", list))
        ]
        if (folder := at(container, "workingDir", str)) and command[:1] != ["mpirun"]:
            command = ["sh", "-c", 'cd "$0" && exec "$@"', folder, *command]
        elif folder:
            self.left_out.append(f"{where}.workingDir")
        for mount in at(container, "volumeMounts", list):
            self._note(mount, f"{where}.volumeMounts", "name mountPath readOnly subPath")
        self._mounts[where] = sorted(
            filter(None, (_mount(each, pod, where) for each in at(container, "volumeMounts", list)))
        )
        resources = self._resources(at(container, "resources", dict), f"{where}.resources")
        own = {"nodes": replica.get("replicas"), "image": container.get("image"), "env": env, "resources": resources}
        return _given(own | {"command": command if runs else []})

    def _env(self, container: Fields, where: str, substitution: Substitution) -> dict[str, str]:
        env: dict[str, str] = {}
        for variable in at(container, "env", list):
            self._note(variable, f"{where}.env", "name value valueFrom")
            name, reference = at(variable, "name", str), at(variable, "valueFrom.fieldRef.fieldPath", str)
            if "valueFrom" in variable and reference not in FIELD_REFERENCES:
                raise InvalidJob(
                    f"{where}.env: {name} comes from the cluster. Give its value, or use the job's `secrets`."
                )
            env[name] = substitution.define(name, FIELD_REFERENCES.get(reference) or at(variable, "value", str))
        return env

    def _resources(self, resources: Fields, where: str) -> Fields:
        asked = resources_of(resources, where)
        self._note(resources, where, "requests limits")
        self.left_out += [f"{where}.{name}" for name in asked if name not in RESOURCES]
        return {RESOURCES[name]: amount for name, amount in asked.items() if name in RESOURCES}

    def _processes(self, part: Fields, key: str, where: str) -> str | None:
        if not (count := str(at(part, key, str))).isdecimal() and count not in ("", "auto", "gpu"):
            self.left_out.append(f"{where}.{key}")
        return count if count.isdecimal() else None

    def _note(self, part: object, where: str, read: str) -> None:
        if not isinstance(part, Mapping):
            raise InvalidJob(f"{where}: expected a mapping")
        refuse_typos(part, where, read.split())
        self.left_out += [f"{where}.{name}".lstrip(".") for name in part if name not in read.split()]


def _mount(mount: Fields, pod: Fields, where: str) -> str | None:
    """Translate a volume mount into our syntax. Return None for an emptyDir at /dev/shm, which is large already."""
    name, path = at(mount, "name", str), at(mount, "mountPath", str)
    volume: Fields = next((each for each in at(pod, "volumes", list) if at(each, "name", str) == name), {})
    more = ",readonly" if at(mount, "readOnly", str).lower() == "true" else ""
    inside = at(mount, "subPath", str)
    if claim := at(volume, "persistentVolumeClaim.claimName", str):
        return f"type=claim,src={claim},dst={path}{more}{inside and f',subpath={inside}'}"
    if source := at(volume, "hostPath.path", str):
        return f"type=bind,src={source}{inside and f'/{inside}'},dst={path}{more}"
    if "emptyDir" in volume:
        return None if path == "/dev/shm" else f"type=tmpfs,dst={path}"
    raise InvalidJob(f"{where}.volumeMounts: the volume {name} is no persistentVolumeClaim, hostPath or emptyDir")


def _given(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if not is_null(value) and value not in ("", [], {})}
