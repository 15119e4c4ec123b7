"""Docker, through docker-py."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import docker
import requests
from docker.models.containers import _create_container_args  # type: ignore[attr-defined]
from docker.types import ContainerConfig

from prefect_trainer.engines.container.api import LONG, Api, ContainerSpec, Facts, Refused, merged, ulimits
from prefect_trainer.spec.errors import EngineUnavailable, InvalidJob
from prefect_trainer.spec.mounts import Mount


class DockerApi(Api):
    name = "docker"

    def __init__(self, address: str, tls: Any = None) -> None:
        try:
            self._client = docker.APIClient(
                address, tls=tls or False, timeout=20, max_pool_size=64, use_ssh_client=address.startswith("ssh:")
            )
        except docker.errors.DockerException as error:
            advice = " (pip install 'prefect-trainer[ssh]')" if "paramiko" in str(error) else ""
            raise EngineUnavailable(f"{error}{advice}") from None
        self._client.trust_env = False  # a proxy is for the internet, and looking one up slows every call
        super().__init__(address)

    def _send(self, method: str, path: str, **options: Any) -> requests.Response:
        return self._client.request(method, f"{self._client.base_url}/v{self._client.api_version}{path}", **options)

    def _facts(self, info: dict[str, Any]) -> Facts:
        self.is_podman = "BuildahVersion" in info
        security = " ".join(info.get("SecurityOptions") or ())
        return Facts(
            rootless="name=rootless" in security,
            remapped="name=userns" in security,
            selinux="name=selinux" in security,
            memory=info["MemTotal"],
            cpus=info["NCPU"],
            limits=tuple(name for name, key in (("cpus", "CpuCfsQuota"), ("memory", "MemoryLimit")) if info.get(key)),
            cdi=any(device["ID"].startswith("nvidia.com/gpu") for device in info.get("DiscoveredDevices") or ()),
        )

    def container_request(self, spec: ContainerSpec) -> dict[str, Any]:
        options: dict[str, Any] = {
            "entrypoint": spec.argv,
            "environment": spec.env,
            "labels": spec.labels,
            "user": spec.user,
            "group_add": spec.groups,
            "working_dir": spec.workdir,
            "network_mode": spec.network,
            "runtime": spec.oci_runtime,
            "shm_size": spec.shm,
            "mem_limit": spec.memory,
            "memswap_limit": spec.memory,
            "nano_cpus": spec.cpus and int(spec.cpus * 1e9),
            # Whatever the daemon's default driver is, we must be able to read the log back.
            "log_config": {"type": "json-file", "config": {"max-size": "256m", "max-file": "4"}},
            "mounts": [_mount(mount) for mount in spec.mounts if mount.type != "device" and not mount.relabel],
            "volumes": [_relabelled(mount) for mount in spec.mounts if mount.relabel],
            "devices": [f"{m.src}:{m.dst}:{'r' if m.readonly else 'rwm'}" for m in spec.mounts if m.type == "device"],
            "device_requests": [self._gpu_request(spec.gpus)] if spec.gpus else [],
        }
        if spec.network not in ("host", "none"):
            options["hostname"] = spec.name
        if settings := spec.settings:
            options |= {
                "privileged": settings.privileged,
                "ipc_mode": settings.ipc_mode,
                "ulimits": [{"name": name, "soft": soft, "hard": hard} for name, soft, hard in ulimits(settings)],
                "healthcheck": {"test": ["CMD", *settings.healthcheck]} if settings.healthcheck else None,
            }
        try:
            request = self._translate(spec.image, merged(options, settings.extra_options if settings else {}))
        except (TypeError, ValueError, docker.errors.DockerException) as error:
            raise InvalidJob(f"extra_options: {error}") from None
        if spec.aliases:
            request["NetworkingConfig"] = {"EndpointsConfig": {spec.network: {"Aliases": spec.aliases}}}
        return request

    def _translate(self, image: str, options: dict[str, Any]) -> dict[str, Any]:
        """What `containers.create` would send, without sending it."""
        version = self._client.api_version
        given = {name: value for name, value in options.items() if value not in (None, [])}
        arguments = _create_container_args({"image": image, "command": None, "version": version, **given})
        config = ContainerConfig(version, **arguments, detach=True)
        return {key: value for key, value in config.items() if value is not None}

    def _gpu_request(self, gpus: list[str]) -> dict[str, Any]:
        if self.facts.cdi:
            return {"driver": "cdi", "device_ids": [f"nvidia.com/gpu={gpu}" for gpu in gpus]}
        # By count, every container would get the same first GPUs.
        return {"capabilities": [["gpu"]], **({"count": -1} if gpus == ["all"] else {"device_ids": gpus})}

    def network_request(self, name: str, subnet: str, labels: dict[str, str]) -> dict[str, Any]:
        return {"Name": name, "CheckDuplicate": True, "Labels": labels, "IPAM": {"Config": [{"Subnet": subnet}]}}

    def resolves_names(self, network: dict[str, Any]) -> bool:
        return network["Name"] not in ("bridge", "none")

    def pull(self, image: str, credentials: dict[str, str] | None) -> Iterator[dict[str, Any]]:
        self._client.reload_config()
        with self._reaching():
            try:
                yield from self._client.pull(image, stream=True, decode=True, auth_config=credentials)
            except docker.errors.APIError as error:
                raise Refused(error.status_code or 500, str(error.explanation)) from None
            except docker.errors.DockerException as error:  # a credential helper failed
                raise Refused(401, str(error)) from None

    def commit(self, container: str, repository: str, tag: str) -> None:
        self.call("POST", "/commit", {}, params={"container": container, "repo": repository, "tag": tag}, timeout=LONG)


def _mount(mount: Mount) -> dict[str, Any]:
    request: dict[str, Any] = {"Type": mount.type, "Source": mount.src, "Target": mount.dst, "ReadOnly": mount.readonly}
    return request | ({"TmpfsOptions": {"SizeBytes": mount.size}} if mount.size else {})


def _relabelled(mount: Mount) -> str:
    """Only the older form of a mount can ask for an SELinux label."""
    return f"{mount.src}:{mount.dst}:{'ro' if mount.readonly else 'rw'},{mount.relabel}"
