"""One container for each node, on Docker or Podman."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefect_trainer.engines import gpus
from prefect_trainer.engines.base import Engine, Label, Launch, NodeState, Progress
from prefect_trainer.engines.container import checks, claims, networks, packages, storage
from prefect_trainer.engines.container.api import Api, Container, ContainerSpec, Refused
from prefect_trainer.engines.container.helpers import ownership
from prefect_trainer.engines.container.images import Image, describe, get_image
from prefect_trainer.engines.inputs import check_inputs, fetch_inputs, input_paths
from prefect_trainer.engines.waiting import in_parallel
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.planning.staging import START
from prefect_trainer.spec.backends import ContainerSettings
from prefect_trainer.spec.errors import SetupError
from prefect_trainer.spec.mounts import Mount, parse_mount
from prefect_trainer.spec.units import size_in_bytes

LINK_PORT = 29399
_ROOT = ("", "0", "root")


class ContainerEngine(Engine):
    settings: ContainerSettings

    def __init__(self, api: Api, settings: ContainerSettings) -> None:
        self.api, self.name = api, api.name
        self.settings = settings.model_copy(update={"engine": api.name, "host": api.address})
        self._images: dict[str, Image] = {}  # by role

    def check(self, plan: Plan) -> list[str]:
        checks.check(self.api, self.settings, plan, self._user_mounts(plan))
        check_inputs(plan)
        if self.settings.privileged and gpus.wants_gpus(plan):
            return ["A privileged node can reach every GPU; only CUDA_VISIBLE_DEVICES keeps it to its own."]
        return []

    def render(self, launch: Launch) -> list[dict[str, Any]]:
        """What is settled only at launch stands in angle brackets."""
        plan, requests = launch.plan, []
        if not self.settings.network:
            subnet = next(networks.subnets(self.settings.subnet_pool, len(plan.node_names())), "<none fits>")
            requests.append({"network": self.api.network_request(plan.id, subnet, _network_labels(launch.labels))})
        for group in plan.groups:
            found = self.api.image(str(group.image))
            image = self._images[group.role] = describe(found) if found else Image(str(group.image))
            if plan.requirements:
                image.id = f"{packages.REPOSITORY}:{packages.tag_for(image, plan.requirements)}"
            asked = group.resources.gpus
            count = asked if isinstance(asked, int) else max(1, len(asked) // group.nodes) if asked != "all" else 1
            launch.gpus |= {name: [f"<GPU {n} of {name}>" for n in range(count)] for name in group.node_names()}
        launch.inputs = {name: Path(f"<{s}>" if "://" in s else s) for name, s in plan.inputs.items()}
        specs = self._specs(launch, shared=storage.may_share_files(self.api))
        return requests + [{"container": spec.name, "request": self.api.container_request(spec)} for spec in specs]

    def create_network(self, plan: Plan, labels: dict[str, str]) -> None:
        name, pool = self.settings.network, self.settings.subnet_pool
        if not name:
            networks.create(self.api, plan.id, pool, len(plan.node_names()), _network_labels(labels))
        elif name != "host":
            networks.create(self.api, name, pool, networks.SHARED_SIZE, {})  # unlabelled, so never removed

    def provision(self, launch: Launch, progress: Progress) -> None:
        by_name: dict[str, Image] = {}
        for group in launch.plan.groups:
            name = str(group.image)
            if name not in by_name:
                image = get_image(self.api, name, self.settings, launch.labels, progress)
                launch.images[name] = image.digest
                if launch.plan.requirements:
                    env, network = self.settings.env | launch.env(group), self.settings.network or launch.plan.id
                    image = packages.with_packages(self.api, image, launch, env, network, progress)
                by_name[name] = image
            self._images[group.role] = by_name[name]
        launch.inputs = fetch_inputs(launch, progress)
        launch.memo["image"] = self._images[launch.plan.groups[0].role].id

    def claim_gpus(self, launch: Launch, progress: Progress) -> str | None:
        if not gpus.wants_gpus(launch.plan):
            return None
        present = claims.inventory(self.api, launch.memo["image"], self.settings.oci_runtime, launch.labels)
        return claims.claim(self.api, launch, launch.memo["image"], present)

    def start(self, launch: Launch, progress: Progress) -> None:
        if "volumes" not in launch.memo and storage.may_share_files(self.api):
            try:
                return self._start(launch, self._bound_specs(launch))
            except Refused as error:
                # The engine is in a virtual machine, or we are in a container, and it cannot see our folder.
                if str(launch.plan.local_output) not in str(error):
                    raise
                self.remove_nodes(launch.plan.id)
        specs = self._specs(launch, shared=False)
        if launch.memo.get("volumes") != "filled":
            progress.note(f"{self.name} does not share this machine's files, so the output is copied there and back")
            launch.memo["volumes"] = "filling"
            storage.fill_volumes(self.api, launch, launch.memo["image"], any(spec.user != "0:0" for spec in specs))
            launch.memo["volumes"] = "filled"
        self._start(launch, specs)

    def nodes(self, job_id: str, attempt: int | None = None) -> dict[str, NodeState]:
        found = self._containers(job_id, f"{Label.ATTEMPT}={attempt}" if attempt else Label.NODE)
        return {item.labels[Label.NODE]: state for item in found if (state := self._state(item))}

    def follow(self, job_id: str, attempt: int, node: str, since: float | None) -> Iterator[bytes]:
        return self.api.logs(f"{job_id}-a{attempt}-{node}", since=since)

    def ask_to_stop(self, job_id: str) -> None:
        self._signal(job_id, "SIGTERM")

    def kill(self, job_id: str) -> None:
        self._signal(job_id, "SIGKILL")

    def remove_nodes(self, job_id: str) -> None:
        in_parallel(self.api.remove, [item.id for item in self._containers(job_id, Label.NODE)])

    def collect(self, plan: Plan, memo: dict[str, Any]) -> list[str]:
        return storage.collect(self.api, plan, memo)

    def remove(self, job_id: str, *, keep_nodes: bool = False, keep_output: bool = False) -> None:
        found = self._containers(job_id)
        # Nodes go first: a GPU is not free until its node is gone.
        in_parallel(self.api.remove, [item.id for item in found if Label.NODE in item.labels and not keep_nodes])
        in_parallel(self.api.remove, [item.id for item in found if Label.NODE not in item.labels])
        if not keep_nodes:
            label = f"{Label.JOB}={job_id}"
            paths = [f"/networks/{name}" for name in self.api.networks(label)]
            paths += [] if keep_output else [f"/volumes/{name}" for name in self.api.volumes(label)]
            in_parallel(self.api.delete, paths)

    def jobs(self) -> dict[str, dict[str, str]]:
        labelled = [*(item.labels for item in self.api.containers(Label.JOB)), *self.api.networks(Label.JOB).values()]
        found: dict[str, dict[str, str]] = {}
        for labels in labelled:
            found.setdefault(labels[Label.JOB], {}).update(labels)
        return found

    def _containers(self, job_id: str, *labels: str) -> list[Container]:
        return self.api.containers(f"{Label.JOB}={job_id}", *labels)

    def _state(self, container: Container) -> NodeState | None:
        if container.state in claims.ACTIVE:
            return NodeState("running")
        state = self.api.state(container.id)
        return NodeState("exited", state["ExitCode"], state["OOMKilled"], state.get("Error", "")) if state else None

    def _signal(self, job_id: str, name: str) -> None:
        running = [item.id for item in self._containers(job_id, Label.NODE) if item.state in claims.ACTIVE]
        in_parallel(lambda container: self.api.signal(container, name), running)

    def _start(self, launch: Launch, specs: list[ContainerSpec]) -> None:
        try:
            if any(launch.gpus.values()):
                created = in_parallel(self.api.create, specs)
                claims.verify(self.api, launch)
                in_parallel(self.api.start, created)
            else:
                in_parallel(lambda spec: self.api.start(self.api.create(spec)), specs)
        except Refused as error:
            if "python3" in str(error):
                advice = "The image needs python3, 3.9 or newer, on its PATH. If only root can run it, set `user`."
                raise SetupError(f"image: {error}. {advice}") from None
            raise

    def _bound_specs(self, launch: Launch) -> list[ContainerSpec]:
        specs = self._specs(launch, shared=True)
        others = {spec.user: spec.image for spec in specs if spec.user != storage.own_user(self.api)}
        launch.memo["other_users"] = others
        storage.prepare_binds(launch, specs[0].mounts, bool(others))
        return specs

    def _user_mounts(self, plan: Plan) -> list[Mount]:
        defaults = [parse_mount(text).anchored(Path.cwd()) for text in self.settings.mounts]
        return list({mount.dst: mount for mount in (*defaults, *plan.mounts)}.values())

    def _specs(self, launch: Launch, shared: bool) -> list[ContainerSpec]:
        mounts = storage.bind_mounts(self.api, launch) if shared else storage.volume_mounts(launch)
        mounts += self._user_mounts(launch.plan)
        # On the host's network jobs share ports. These lie below the range that the system hands out.
        port = random.SystemRandom().randrange(20000, 29000) if self.settings.network == "host" else LINK_PORT
        return [
            self._spec(launch, group, index, mounts, port, shared)
            for group in launch.plan.groups
            for index in range(group.nodes)
        ]

    def _spec(
        self, launch: Launch, group: Group, index: int, mounts: list[Mount], port: int, shared: bool
    ) -> ContainerSpec:
        plan, settings, image, resources = launch.plan, self.settings, self._images[group.role], group.resources
        node, prefix = f"{group.role}-{index}", f"{plan.id}-a{launch.attempt}"
        node_gpus = launch.gpus.get(node, [])
        ourselves = storage.own_user(self.api) if shared else "0:0"
        user = settings.user or (ourselves if image.user.partition(":")[0] in _ROOT else image.user)
        user = "0:0" if user in _ROOT else user
        # Another user writes through our group; a device, such as AMD's, is opened through its own.
        groups = [] if user == ourselves else [ourselves.partition(":")[2]]
        groups += _device_groups(mounts) if shared and not self.api.facts.rootless else []
        # CUDA images ask for every GPU by default, and get them where NVIDIA's runtime is the engine's default.
        env = {"NVIDIA_VISIBLE_DEVICES": "void"} if not node_gpus else {}
        env = image.env | env | settings.env | launch.env(group)
        if node_gpus:
            env |= {"NVIDIA_VISIBLE_DEVICES": ",".join(node_gpus)} if not self.api.facts.cdi else {}
            env |= {"CUDA_VISIBLE_DEVICES": ",".join(node_gpus)} if settings.privileged else {}
        hosts = "127.0.0.1" if settings.network == "host" else f"{prefix}-{{role}}-{{index}}"
        inputs = input_paths(launch.inputs, storage.WORK)
        env |= launch.node_env(
            group, index, hosts=hosts, port=port, output=storage.OUTPUT, work=storage.WORK, inputs=inputs
        )
        labels = {
            Label.PART: "node",
            Label.ATTEMPT: str(launch.attempt),
            Label.NODE: node,
            Label.GPUS: ",".join(node_gpus),
        }
        shm = size_in_bytes(resources.shm) if resources.shm else self.api.facts.memory // 2
        return ContainerSpec(
            name=f"{prefix}-{node}",
            image=image.id,
            argv=[*image.python, f"{storage.bundle_path(plan)}/{START}"],
            labels=launch.labels | ownership() | labels,
            env=env,
            user=user,
            groups=groups,
            workdir=storage.WORK,
            network=settings.network or plan.id,
            aliases=[] if settings.network else [node],
            mounts=mounts,
            gpus=node_gpus,
            cpus=resources.cpus,
            memory=size_in_bytes(resources.memory) if resources.memory else None,
            shm=None if settings.ipc_mode == "host" else shm,
            oci_runtime=settings.oci_runtime,
            settings=settings,
        )


def _network_labels(labels: dict[str, str]) -> dict[str, str]:
    return labels | {Label.PART: "network"}


def _device_groups(mounts: list[Mount]) -> list[str]:
    roots = [Path(mount.src) for mount in mounts if mount.type == "device" and os.path.exists(mount.src)]
    return sorted({str(path.stat().st_gid) for root in roots for path in (root, *root.glob("*"))} - {"0"})
