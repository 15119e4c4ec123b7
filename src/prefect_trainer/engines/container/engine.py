"""One container for each node, on Docker or Podman."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from prefect_trainer.engines import gpus
from prefect_trainer.engines.base import Engine, Launch, NodeState
from prefect_trainer.engines.container import checks, claims, entrypoints, networks, packages, storage, volumes
from prefect_trainer.engines.container.images import Image, get_image, local_image
from prefect_trainer.engines.container.nodes import Nodes, node_user
from prefect_trainer.engines.inputs import check_inputs, fetch_inputs
from prefect_trainer.local.waiting import Progress, in_parallel
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.backends import ContainerSettings
from prefect_trainer.spec.errors import SetupError
from prefect_trainer.spec.labels import Label
from prefect_trainer.spec.mounts import parse_mount
from prefect_trainer.transports.containers.api import Api, Container, ContainerSpec, Refused


class ContainerEngine(Engine):
    settings: ContainerSettings

    def __init__(self, api: Api, settings: ContainerSettings) -> None:
        self.api, self.name = api, api.name
        mounts = [parse_mount(text).anchored().text() for text in settings.mounts]
        self.settings = settings.model_copy(update={"engine": api.name, "host": api.address, "mounts": mounts})
        self._images: dict[str, Image] = {}  # by role

    def check(self, plan: Plan) -> list[str]:
        checks.check(self.api, self.settings, plan, plan.mounts_over(self.settings.mounts))
        if self.settings.extra_options:
            self.render(Launch(plan, 1, plan.job.labels | {Label.JOB: plan.id}))
        check_inputs(plan)
        if self.settings.privileged and gpus.wants_gpus(plan):
            return ["A privileged node can reach every GPU; only CUDA_VISIBLE_DEVICES keeps it to its own."]
        return []

    def render(self, launch: Launch) -> list[dict[str, Any]]:
        """What is settled only at launch stands in angle brackets."""
        plan, images, shared = launch.plan, {}, storage.may_share_files(self.api)
        for group in plan.groups:
            image = local_image(self.api, str(group.image)) or Image(f"<{group.image}, once pulled>")
            known = entrypoints.as_known(image, node_user(self.api, self.settings, image, shared))
            untried = [f"<{' '.join(image.entrypoint)}, if it runs what it is given>", *image.python]
            image = images[group.role] = known or replace(image, python=untried)
            if plan.requirements:
                name = packages.image_name(image, plan)
                image.id = built["Id"] if (built := self.api.image(name)) else f"<{name}, once built>"
            asked = group.resources.gpus
            count = asked if isinstance(asked, int) else max(1, len(asked) // group.nodes) if asked != "all" else 1
            launch.gpus |= {name: [f"<GPU {n} of {name}>" for n in range(count)] for name in group.node_names()}
        launch.inputs = {name: Path(f"<{s}>" if "://" in s else s) for name, s in plan.inputs.items()}
        specs = Nodes(self.api, self.settings, launch, images, shared).specs
        return [
            *networks.render(self.api, self.settings, plan, launch.labels),
            *({"volume": request["Name"], "request": request} for request in volumes.requests(launch) if not shared),
            *({"container": spec.name, "request": self.api.container_request(spec)} for spec in specs),
        ]

    def create_network(self, plan: Plan, labels: dict[str, str]) -> None:
        networks.create(self.api, self.settings, plan, labels)

    def provision(self, launch: Launch, progress: Progress) -> None:
        by_name: dict[str, Image] = {}
        for group in launch.plan.groups:
            name = str(group.image)
            if name not in by_name:
                image = self._image(name, launch, progress)
                if launch.plan.requirements:
                    env, network = self.settings.env | launch.env(group), self.settings.network or launch.plan.id
                    with self._naming_the_field(launch):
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
        storage.check_work(launch.plan)
        with self._naming_the_field(launch):
            if not (self._shares_files(launch) and self._start_on_our_files(launch)):
                self._start_on_volumes(launch, progress)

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
        if memo.get("volumes") == "filled":
            return volumes.copy_back(self.api, plan, memo["image"])
        return storage.take_back(
            self.api, plan, {user: Image(**image) for user, image in memo.get("other_users", {}).items()}
        )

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

    def _shares_files(self, launch: Launch) -> bool:
        return "volumes" not in launch.memo and storage.may_share_files(self.api)

    def _image(self, name: str, launch: Launch, progress: Progress) -> Image:
        """Later attempts go on with the image of the first."""
        pinned = launch.memo.setdefault("pinned", {})
        image = local_image(self.api, pinned[name]) if name in pinned else None
        image = image or get_image(self.api, name, self.settings, progress)
        pinned[name], launch.images[name] = image.id, image.digest
        claims.refuse_if_too_many(self.api, launch, image.id, self.settings.oci_runtime)
        user = node_user(self.api, self.settings, image, self._shares_files(launch))
        return entrypoints.learn(self.api, image, user, launch.labels, progress)

    def _start_on_our_files(self, launch: Launch) -> bool:
        """False if the engine cannot see them: it is in a virtual machine, or we are in a container."""
        nodes = Nodes(self.api, self.settings, launch, self._images, shared=True)
        storage.make_mount_points(launch.plan, nodes.mounts)
        if others := nodes.other_users():
            launch.memo["other_users"] = {user: asdict(image) for user, image in others.items()}
            storage.lend(launch.plan)
        try:
            self._start(launch, nodes.specs)
        except Refused as error:
            if not any(_names(error, mount.src) for mount in nodes.our_mounts):
                raise
            self.remove_nodes(launch.plan.id)
            launch.memo.pop("other_users", None)
            storage.take_back(self.api, launch.plan, {})
            return False
        return True

    def _start_on_volumes(self, launch: Launch, progress: Progress) -> None:
        nodes = Nodes(self.api, self.settings, launch, self._images, shared=False)
        if launch.memo.get("volumes") != "filled":
            progress.note(f"{self.name} does not share this machine's files, so the output is copied there and back")
            launch.memo["volumes"] = "filling"
            volumes.fill(
                self.api, launch, self._images[launch.plan.groups[0].role], bool(nodes.other_users()), progress
            )
            launch.memo["volumes"] = "filled"
        self._start(launch, nodes.specs)

    def _start(self, launch: Launch, specs: list[ContainerSpec]) -> None:
        if any(launch.gpus.values()):
            created = in_parallel(self.api.create, specs)
            claims.verify(self.api, launch)
            in_parallel(self.api.start, created)
        else:
            in_parallel(lambda spec: self.api.start(self.api.create(spec)), specs)

    @contextmanager
    def _naming_the_field(self, launch: Launch) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            mounts = launch.plan.mounts_over(self.settings.mounts)
            if "python3" in str(error) and not any(_names(error, mount.src) for mount in mounts):
                advice = "The image needs python3, 3.9 or newer, on its PATH. If only root can run it, set `user`."
                raise SetupError(f"image: {error}. {advice}") from None
            values = [("mounts", mount.src) for mount in mounts]
            values += [("oci_runtime", self.settings.oci_runtime or ""), ("user", self.settings.user or "")]
            values += [("ulimits", "rlimit"), ("ulimits", "rlimits"), ("ulimits", "setrlimit")]
            values += [("ipc_mode", "/dev/mqueue")]
            if field := next((field for field, value in values if _names(error, value)), None):
                raise SetupError(f"{field}: {error}") from None
            raise


def _names(error: Refused, value: str) -> bool:
    return bool(value and re.search(rf"(?<![\w/.-]){re.escape(value)}(?![\w/.-])", str(error)))
