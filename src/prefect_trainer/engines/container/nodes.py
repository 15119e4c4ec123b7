"""What each node's container is to be, as data."""

from __future__ import annotations

import os
import random
from pathlib import Path

from prefect_trainer.engines.base import Launch
from prefect_trainer.engines.container import storage, volumes
from prefect_trainer.engines.container.images import Image
from prefect_trainer.engines.inputs import input_paths
from prefect_trainer.planning.plan import Group
from prefect_trainer.planning.staging import START
from prefect_trainer.spec.backends import ContainerSettings
from prefect_trainer.spec.labels import Label
from prefect_trainer.spec.units import size_in_bytes
from prefect_trainer.transports.containers.api import BUILT_IN_NETWORKS, Api, ContainerSpec
from prefect_trainer.transports.containers.helpers import ownership

LINK_PORT = 29399
IMAGE = "prefect-trainer.image"
_ROOT = ("", "0", "root")


def node_user(api: Api, settings: ContainerSettings, image: Image, shared: bool) -> str:
    """An image that would run as root runs as us, so that what it writes is ours from the start."""
    ourselves = storage.own_user(api) if shared else "0:0"
    user = settings.user or (ourselves if image.user.partition(":")[0] in _ROOT else image.user)
    return "0:0" if user in _ROOT else user


class Nodes:
    """`images` is by role. `shared` says that the engine sees our files."""

    def __init__(
        self, api: Api, settings: ContainerSettings, launch: Launch, images: dict[str, Image], shared: bool
    ) -> None:
        self._api, self._settings, self._launch, self._images, self._shared = api, settings, launch, images, shared
        self._prefix = f"{launch.plan.id}-a{launch.attempt}"
        self.our_mounts = storage.bind_mounts(api, launch) if shared else volumes.mounts(launch)
        self.mounts = self.our_mounts + launch.plan.mounts_over(settings.mounts)
        # On the host's network jobs share ports. These lie below the range that the system hands out.
        self._port = random.SystemRandom().randrange(20000, 29000) if settings.network == "host" else LINK_PORT
        self.specs = [self._spec(group, index) for group in launch.plan.groups for index in range(group.nodes)]

    def other_users(self) -> dict[str, Image]:
        ourselves = storage.own_user(self._api) if self._shared else "0:0"
        users = {node_user(self._api, self._settings, image, self._shared): image for image in self._images.values()}
        return {user: image for user, image in users.items() if user != ourselves}

    def _spec(self, group: Group, index: int) -> ContainerSpec:
        launch, settings, image, resources = self._launch, self._settings, self._images[group.role], group.resources
        node = f"{group.role}-{index}"
        gpus = launch.gpus.get(node, [])
        labels = {Label.PART: "node", Label.ATTEMPT: str(launch.attempt), Label.NODE: node}
        labels |= {Label.GPUS: ",".join(gpus), IMAGE: str(group.image)}
        shm = size_in_bytes(resources.shm) if resources.shm else self._api.facts.memory // 2
        user = node_user(self._api, settings, image, self._shared)
        return ContainerSpec(
            name=f"{self._prefix}-{node}",
            image=image.id,
            argv=[*image.python, f"{storage.bundle_path(launch.plan)}/{START}"],
            labels=launch.labels | ownership() | labels,
            env=self._env(group, index, gpus),
            user=user,
            groups=self._groups(user),
            workdir=image.workdir if len(image.python) > 1 else storage.WORK,  # an entry point starts in its own
            network=settings.network or launch.plan.id,
            aliases=[] if settings.network else [node],
            mounts=self.mounts,
            gpus=gpus,
            cpus=resources.cpus,
            memory=size_in_bytes(resources.memory) if resources.memory else None,
            shm=None if settings.ipc_mode == "host" else shm,
            oci_runtime=settings.oci_runtime,
            settings=settings,
        )

    def _env(self, group: Group, index: int, gpus: list[str]) -> dict[str, str]:
        launch, settings = self._launch, self._settings
        # CUDA images ask for every GPU by default, and get them where NVIDIA's runtime is the engine's default.
        env = self._images[group.role].env | {"NVIDIA_VISIBLE_DEVICES": "void"} | settings.env | launch.env(group)
        if gpus:
            env |= {"NVIDIA_VISIBLE_DEVICES": "void" if self._api.facts.cdi else ",".join(gpus)}
            env |= {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if settings.privileged else {}
        hosts = "127.0.0.1" if settings.network in BUILT_IN_NETWORKS else f"{self._prefix}-{{role}}-{{index}}"
        inputs = input_paths(launch.inputs, storage.WORK)
        return env | launch.node_env(
            group, index, hosts=hosts, port=self._port, output=storage.OUTPUT, work=storage.WORK, inputs=inputs
        )

    def _groups(self, user: str) -> list[str]:
        """Another user writes through our group. Shared data and devices, such as AMD's, are opened through theirs."""
        if not self._shared or self._api.facts.rootless:
            return [] if user == "0:0" else ["0"]
        devices = [Path(mount.src) for mount in self.mounts if mount.type == "device" and os.path.exists(mount.src)]
        groups = {path.stat().st_gid for root in devices for path in (root, *root.glob("*")) if path.exists()} - {0}
        return [str(group) for group in sorted(groups | {os.getgid(), *os.getgroups()})]
