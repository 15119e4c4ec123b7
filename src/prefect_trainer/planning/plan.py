"""A job with every default filled in."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from prefect_trainer.node.workdir import OUR_FOLDER
from prefect_trainer.packaging.snapshot import CodeFacts
from prefect_trainer.spec.job import Job, Resources
from prefect_trainer.spec.mounts import Mount, parse_mount


class Group(BaseModel):
    """The nodes of one role."""

    role: str
    nodes: int
    processes: int | None  # None: one for each GPU, which `gpus: all` leaves open until launch
    per_process: bool
    service: bool
    image: str | None
    resources: Resources
    env: dict[str, str]
    argv: list[str]

    def node_names(self) -> list[str]:
        return [f"{self.role}-{index}" for index in range(self.nodes)]


class Plan(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    id: str
    name: str
    job: Job  # with a callable replaced by its name
    launcher: str
    groups: list[Group]  # services last
    requirements: list[str]  # the lines of a pip requirements file
    inputs: dict[str, str]
    mounts: list[Mount]
    code: CodeFacts
    output: str  # as users are told it
    local_output: Path  # the same, unless the output is in a cluster

    @property
    def folder(self) -> Path:
        """Holds the record, the logs and the bundle."""
        return self.local_output / OUR_FOLDER / self.id

    @property
    def bundle(self) -> Path:
        return self.folder / "node"

    @property
    def work(self) -> Path:
        return self.local_output / "work"

    def mounts_over(self, defaults: list[str]) -> list[Mount]:
        """The job's own win over the backend's."""
        return list({mount.dst: mount for mount in (*map(parse_mount, defaults), *self.mounts)}.values())

    def node_names(self) -> list[str]:
        return [name for group in self.groups for name in group.node_names()]
