"""What a container engine must refuse before anything starts."""

from __future__ import annotations

import os
import re
from pathlib import PurePosixPath

from prefect_trainer.engines.container import storage
from prefect_trainer.engines.container.api import RESERVED_OPTIONS, Api, ContainerSpec
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.spec.backends import ContainerSettings
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.mounts import Mount


def check(api: Api, settings: ContainerSettings, plan: Plan, mounts: list[Mount]) -> None:
    for group in plan.groups:
        _check_group(api, settings, group)
    for mount in mounts:
        _check_mount(api, mount)
    if reserved := sorted(RESERVED_OPTIONS & settings.extra_options.keys()):
        raise InvalidJob(f"extra_options: {reserved[0]} is set by the job, the backend's own fields or the launcher")
    api.container_request(ContainerSpec("check", "check", ["check"], {}, settings=settings))
    network = api.network(settings.network) if settings.network not in (None, "host") and settings.network else None
    if network and len(plan.node_names()) > 1 and not api.resolves_names(network):
        raise InvalidJob(f"network: nodes cannot find each other by name on {settings.network}. Name another network.")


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


def _check_mount(api: Api, mount: Mount) -> None:
    if mount.type not in ("bind", "volume", "device", "tmpfs"):
        raise InvalidJob(f"mounts: type={mount.type} exists only on Kubernetes")
    if mount.dst == storage.WORK or PurePosixPath(mount.dst).is_relative_to("/trainer"):
        raise InvalidJob(f"mounts: {mount.dst} is where the job's own files are. Choose another destination.")
    # From inside a container we cannot see the engine's files; there the engine itself refuses the mount.
    sees_files = api.address.startswith("unix://") and not any(
        map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))
    )
    is_path = mount.type in ("bind", "device") and mount.src.startswith("/")
    if is_path and (sees_files or mount.relabel) and not os.path.exists(mount.src):
        raise InvalidJob(f"mounts: {mount.src} does not exist")
