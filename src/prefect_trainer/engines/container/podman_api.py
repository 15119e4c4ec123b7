"""Podman's own API, through podman-py. Its Docker-compatible one drops GPU requests in silence."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests
from docker import auth
from docker.errors import DockerException
from docker.utils.json_stream import json_stream
from podman.api import APIClient
from podman.domain.containers_create import CreateMixin

from prefect_trainer.engines.container.api import LONG, Api, ContainerSpec, Facts, Refused, merged, ulimits
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.mounts import Mount

_CPU_PERIOD = 100_000
_NO_LIMIT = 2**64 - 1


class PodmanApi(Api):
    name = "podman"

    def __init__(self, address: str, identity: str | None = None) -> None:
        options = {"identity": identity} if identity else {}
        self._client = APIClient(base_url=address, version="4.0.0", max_pool_size=64, **options)
        self._client.trust_env = False
        super().__init__(address)

    def _send(self, method: str, path: str, **options: Any) -> requests.Response:
        response: requests.Response = getattr(self._client, method.lower())(path, **options)
        return response

    def _facts(self, info: dict[str, Any]) -> Facts:
        host = info["host"]
        controllers = host.get("cgroupControllers") or ()
        return Facts(
            rootless=host["security"]["rootless"],
            remapped=False,
            selinux=host["security"]["selinuxEnabled"],
            memory=host["memTotal"],
            cpus=host["cpus"],
            limits=tuple(name for name, key in (("cpus", "cpu"), ("memory", "memory")) if key in controllers),
            cdi=True,
        )

    def container_request(self, spec: ContainerSpec) -> dict[str, Any]:
        """Written out in full, because podman-py's translation loses read-only mounts, CPU limits and more."""
        devices = [f"{m.src}:{m.dst}:{'r' if m.readonly else 'rwm'}" for m in spec.mounts if m.type == "device"]
        request: dict[str, Any] = {
            "name": spec.name,
            "image": spec.image,
            "entrypoint": spec.argv,
            "env": spec.env,
            "httpproxy": False,
            "labels": spec.labels,
            "user": spec.user,
            "groups": spec.groups,
            "work_dir": spec.workdir,
            "oci_runtime": spec.oci_runtime,
            "shm_size": spec.shm,
            "stop_timeout": 0,  # removing is not stopping: the grace period is over by then
            "log_configuration": {"driver": "k8s-file"},  # journald drops lines under load
            "mounts": [_mount(mount) for mount in spec.mounts if mount.type in ("bind", "tmpfs")],
            "volumes": [
                {"Name": m.src, "Dest": m.dst, "Options": _options(m)} for m in spec.mounts if m.type == "volume"
            ],
            "devices": [{"path": path} for path in (*devices, *(f"nvidia.com/gpu={gpu}" for gpu in spec.gpus))],
            "netns": {"nsmode": spec.network if spec.network in ("host", "none") else "bridge"},
            "resource_limits": {
                "cpu": spec.cpus and {"period": _CPU_PERIOD, "quota": int(spec.cpus * _CPU_PERIOD)},
                "memory": spec.memory and {"limit": spec.memory, "swap": spec.memory},
            },
        }
        if spec.network not in ("host", "none"):
            request |= {"hostname": spec.name, "Networks": {spec.network: {"aliases": spec.aliases}}}
        if settings := spec.settings:
            request |= {
                "privileged": settings.privileged,
                "ipcns": {"nsmode": settings.ipc_mode},
                "healthconfig": {"Test": ["CMD", *settings.healthcheck], "Interval": 30 * 10**9, "Timeout": 30 * 10**9}
                if settings.healthcheck
                else None,
                "r_limits": [
                    {"type": f"RLIMIT_{name.upper()}", "soft": soft & _NO_LIMIT, "hard": hard & _NO_LIMIT}
                    for name, soft, hard in ulimits(settings)
                ],
            }
            for name, value in settings.extra_options.items():
                request = _with_option(request, name, value)
        pruned: dict[str, Any] = _pruned(request)
        return pruned | {"env": request["env"], "labels": request["labels"], "entrypoint": spec.argv}

    def network_request(self, name: str, subnet: str, labels: dict[str, str]) -> dict[str, Any]:
        return {
            "name": name,
            "driver": "bridge",
            "dns_enabled": True,
            "labels": labels,
            "subnets": [{"subnet": subnet}],
        }

    def networks(self, label: str) -> dict[str, dict[str, str]]:
        return {item["name"]: item["labels"] for item in self.labelled("/networks/json", label)}

    def volumes(self, label: str) -> list[str]:
        return [item["Name"] for item in self.labelled("/volumes/json", label)]

    def network(self, name: str) -> dict[str, Any] | None:
        return self.find(f"/networks/{quote(name, safe='')}/json")

    def resolves_names(self, network: dict[str, Any]) -> bool:
        return bool(network["dns_enabled"])

    def pull(self, image: str, credentials: dict[str, str] | None) -> Iterator[dict[str, Any]]:
        # Podman would ask which registry a short name means; jobs mean what Docker means.
        registry, _ = auth.resolve_repository_name(image)
        reference = image if image.startswith(f"{registry}/") else f"{registry}/{image}"
        login = credentials or _own_login(registry)
        headers = {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(login).encode()).decode()} if login else {}
        stream = self.stream("POST", "/images/pull", params={"reference": reference}, headers=headers, timeout=LONG)
        items: Any = json_stream(chunk.decode(errors="replace") for chunk in stream)
        for item in items:
            yield item | {"status": item.get("stream", "").strip()}

    def commit(self, container: str, repository: str, tag: str) -> None:
        self.call("POST", "/commit", params={"container": container, "repo": repository, "tag": tag}, timeout=LONG)


def _options(mount: Mount) -> list[str]:
    options = ["ro" if mount.readonly else "rw", mount.relabel, mount.size and f"size={mount.size}"]
    return [str(option) for option in options if option]


def _mount(mount: Mount) -> dict[str, Any]:
    options = _options(mount) + (["rbind"] if mount.type == "bind" else ["mode=1777"])
    return {"type": mount.type, "source": mount.src or "tmpfs", "destination": mount.dst, "options": options}


def _pruned(value: Any) -> Any:
    """Without what is empty. A network with no options of its own must stay."""
    if not isinstance(value, dict):
        return value
    items = ((key, item if key == "Networks" else _pruned(item)) for key, item in value.items())
    return {key: item for key, item in items if item not in (None, {}, [], [None])}


def _with_option(request: dict[str, Any], name: str, value: Any) -> Any:
    try:
        translated = _pruned(CreateMixin._render_payload({name: value}))
        if not translated:
            raise ValueError("podman-py would drop it")
        return merged(request, translated)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InvalidJob(f"extra_options: {name}: {error}") from None


def _own_login(registry: str) -> dict[str, str] | None:
    """Where `podman login` saves it, in Podman's own order."""
    env = os.environ
    paths = (
        env.get("REGISTRY_AUTH_FILE", ""),
        f"{env.get('XDG_RUNTIME_DIR', f'/run/user/{os.getuid()}')}/containers/auth.json",
        f"/run/containers/{os.getuid()}/auth.json",
        f"{env.get('XDG_CONFIG_HOME', Path.home() / '.config')}/containers/auth.json",
        f"{env.get('DOCKER_CONFIG', Path.home() / '.docker')}/config.json",
    )
    for path in filter(os.path.isfile, paths):
        try:
            login = auth.load_config(path).resolve_authconfig(registry)
        except DockerException as error:
            raise Refused(401, str(error)) from None
        if login:
            return {key.lower(): value for key, value in login.items() if value}
    return None
