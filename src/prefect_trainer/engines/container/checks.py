"""What a container engine must refuse before anything starts."""

from __future__ import annotations

import os
import re
import sys
from pathlib import PurePosixPath

from prefect_trainer.engines.container.settings import ContainerSettings
from prefect_trainer.engines.container.staging.mounted import WORK
from prefect_trainer.engines.container.transport.api import Api
from prefect_trainer.engines.container.transport.specs import BUILT_IN_NETWORKS
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.spec.errors import InvalidJob, shown
from prefect_trainer.spec.mounts import Mount

# These would break the gang or the way that we read its output, or have a field that is checked.
_RESERVED_OPTIONS = frozenset(
    {"auto_remove", "cmd", "command", "detach", "entrypoint", "healthcheck", "hostname", "image", "ipc_mode"}
    | {"log_config", "mounts", "name", "network", "network_disabled", "network_mode", "networking_config", "networks"}
    | {"pod", "privileged", "remove", "restart_policy", "runtime", "shm_size", "tty", "ulimits", "user", "volumes"}
    | {"workdir", "working_dir"}
)


def check(api: Api, settings: ContainerSettings, plan: Plan, mounts: list[Mount]) -> None:
    for group in plan.groups:
        _check_group(api, settings, group)
    for mount in mounts:
        _check_mount(api, settings, plan, mount)
    if reserved := sorted(_RESERVED_OPTIONS & settings.extra_options.keys()):
        raise InvalidJob(f"extra_options: {reserved[0]} is set by the job, the backend's own fields or prefect-trainer")
    name = settings.network
    if name and name != "host" and len(plan.node_names()) > 1:
        network = None if name in BUILT_IN_NETWORKS else api.network(name)
        if name == "none" or (network and not api.resolves_names(network)):
            raise InvalidJob(f"network: nodes cannot find each other by name on {name}. Name another network.")


def _check_group(api: Api, settings: ContainerSettings, group: Group) -> None:
    resources = group.resources
    if not group.image:
        raise InvalidJob("image: neither the job nor its runtime names one")
    if not re.fullmatch(r"\w[\w.:@/-]*", group.image, re.ASCII) or "/.." in group.image:
        raise InvalidJob(f"image: {group.image!r} is not the name of an image")
    for limit in ("cpus", "memory"):
        if getattr(resources, limit) and limit not in api.facts.limits:
            raise InvalidJob(
                f"resources.{limit}: this {api.name} cannot enforce the limit; a rootless engine needs cgroup v2 "
                "with that controller delegated. Leave it out, or use another engine."
            )
    if resources.cpus and resources.cpus > api.facts.cpus:
        raise InvalidJob(f"resources.cpus: {resources.cpus:g} asked, but this engine has {api.facts.cpus}")
    if resources.shm and settings.ipc_mode == "host":
        raise InvalidJob("resources.shm: with ipc_mode `host`, nodes use the machine's own /dev/shm")


def _check_mount(api: Api, settings: ContainerSettings, plan: Plan, mount: Mount) -> None:
    if mount.type not in ("bind", "volume", "device", "tmpfs"):
        raise InvalidJob(f"mounts: type={mount.type} exists only on Kubernetes")
    ours = ("/trainer", *(f"{WORK}/{name}" for name in plan.inputs))
    if mount.dst == WORK or any(map(PurePosixPath(mount.dst).is_relative_to, ours)):
        raise InvalidJob(f"mounts: {mount.dst} is where the job's own files are. Choose another destination.")
    if mount.type == "device" and mount.readonly and (api.facts.rootless or settings.privileged):
        raise InvalidJob(f"mounts: {mount.src} cannot be read-only in a rootless or privileged container")
    # From inside a container we cannot see the engine's files; there the engine itself refuses the mount.
    contained = any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))
    sees_files = api.socket_owner is not None and not contained
    is_path = mount.type == "bind" or (mount.type == "device" and sys.platform == "linux")
    # Docker makes a missing source that it is asked to relabel.
    if is_path and (sees_files or (mount.relabel and api.name == "docker")) and _is_missing(mount.src):
        raise InvalidJob(f"mounts: {shown(mount.src)} does not exist")


def _is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return not isinstance(error, PermissionError)  # the engine may see more than we do
    return False
