"""What every engine does, and the data that it is given."""

from __future__ import annotations

import json
import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from prefect_trainer.local.home import home
from prefect_trainer.local.waiting import Progress
from prefect_trainer.node import protocol
from prefect_trainer.node.text import Masker
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.spec.backends import BackendSettings
from prefect_trainer.spec.units import seconds

_LOOKS_SECRET = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|_KEY", re.IGNORECASE)


@dataclass
class NodeState:
    """`queued` waits for admission, which counts toward no time limit. `broken` will never start."""

    phase: Literal["queued", "starting", "running", "exited", "broken"]
    exit_code: int | None = None
    out_of_memory: bool = False
    reason: str = ""


@dataclass
class Launch:
    """One attempt of a plan. The engine fills in the second half as it gets ready."""

    plan: Plan
    attempt: int
    labels: dict[str, str]
    copied_env: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    time_left: float | None = None
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    memo: dict[str, Any] = field(default_factory=dict)  # the engine's own JSON, kept in the record until clean-up
    inputs: dict[str, Path] = field(default_factory=dict)
    images: dict[str, str] = field(default_factory=dict)  # name to digest
    gpus: dict[str, list[str]] = field(default_factory=dict)  # node to UUIDs

    def env(self, group: Group) -> dict[str, str]:
        return self.copied_env | group.env | self.secrets

    def masked(self) -> list[str]:
        """The variables whose values must not be shown."""
        copied = [name for name, value in self.copied_env.items() if _LOOKS_SECRET.search(name) and len(value) >= 8]
        return [*self.secrets, *copied]

    def masker(self) -> Masker:
        return Masker((self.copied_env | self.secrets)[name] for name in self.masked())

    def processes(self, group: Group) -> int:
        asked = group.resources.gpus
        gpus = asked if isinstance(asked, int) else len(self.gpus.get(f"{group.role}-0", ()))
        return group.processes or gpus or 1

    def node_env(
        self, group: Group, index: int, *, hosts: str, port: int, output: str, work: str, inputs: dict[str, str]
    ) -> dict[str, str]:
        """The variables that tell a supervisor who it is. All of the job's nodes are taken to share one machine."""
        job = self.plan.job
        spec: protocol.NodeSpec = {
            "job": self.plan.id,
            "attempt": self.attempt,
            "token": self.token,
            "role": group.role,
            "groups": [
                {
                    "role": each.role,
                    "nodes": each.nodes,
                    "processes": self.processes(each),
                    "service": each.service,
                    "per_process": each.per_process,
                }
                for each in self.plan.groups
            ],
            "launcher": self.plan.launcher,
            "hosts": hosts,
            "port": port,
            "output": output,
            "work": work,
            "inputs": inputs,
            "expand": [name for name, value in group.env.items() if "${TRAINER_" in value],
            "secrets": self.masked(),
            "gpus": self.gpus.get(f"{group.role}-{index}", []),
            "cpus": group.resources.cpus,
            "neighbours": sum(each.nodes for each in self.plan.groups),
            "time_left": self.time_left,
            "start_timeout": seconds(job.start_timeout),
            "stall_timeout": seconds(job.stall_timeout) if job.stall_timeout else None,
            "grace_period": seconds(job.grace_period),
            "keep_checkpoints": str(job.keep_checkpoints),
        }
        return {protocol.SPEC: json.dumps(spec), protocol.ROLE_RANK: str(index)}


class Engine(ABC):
    """Every method is safe to call twice, and touches only what carries the job's label."""

    name: str
    settings: BackendSettings  # with what was detected filled in, so that the same engine is found again

    def place_output(self, output: str | None, default: str) -> tuple[str, Path]:
        """The output as users are told it, and the local folder for its record. `default` starts from the root."""
        root = Path(self.settings.output_root or home("runs"))
        path = Path(os.path.abspath(os.path.expanduser(output or root / default)))
        return str(path), path

    @abstractmethod
    def check(self, plan: Plan) -> list[str]:
        """Raise `InvalidJob` for what this engine cannot honour. Returns warnings."""

    @abstractmethod
    def render(self, launch: Launch) -> list[dict[str, Any]]:
        """The requests that `create_network` and `start` would send."""

    def create_network(self, plan: Plan, labels: dict[str, str]) -> None:  # noqa: B027 - not every engine has one
        """Let the job's nodes reach each other."""

    @abstractmethod
    def provision(self, launch: Launch, progress: Progress) -> None:
        """Get the images, packages and inputs, or raise `SetupError`."""

    def claim_gpus(self, launch: Launch, progress: Progress) -> str | None:
        """Fill in `launch.gpus`, or claim none and say what the job waits for."""
        return None

    @abstractmethod
    def start(self, launch: Launch, progress: Progress) -> None:
        """Start every node."""

    @abstractmethod
    def nodes(self, job_id: str, attempt: int | None = None) -> dict[str, NodeState]:
        """The nodes that exist, by name."""

    @abstractmethod
    def follow(self, job_id: str, attempt: int, node: str, since: float | None) -> Iterator[bytes]:
        """A node's output, from its start or from any point before `since`. It may end early, or yield nothing."""

    @abstractmethod
    def ask_to_stop(self, job_id: str) -> None:
        """Send each node's supervisor a SIGTERM."""

    @abstractmethod
    def kill(self, job_id: str) -> None:
        """End the nodes now. Their output should stay readable."""

    @abstractmethod
    def remove_nodes(self, job_id: str) -> None:
        """Remove the nodes of every attempt. The network and the GPUs stay the job's."""

    def collect(self, plan: Plan, memo: dict[str, Any]) -> list[str]:
        """Make what the nodes wrote the user's, in the output folder. Returns warnings."""
        return []

    @abstractmethod
    def remove(self, job_id: str, *, keep_nodes: bool = False, keep_output: bool = False) -> None:
        """Remove all that the job holds. `keep_output` spares storage whose files were not collected."""

    @abstractmethod
    def jobs(self) -> dict[str, dict[str, str]]:
        """The labels of each job that has anything on this engine, by its id."""

    def store_record(self, job_id: str, text: str) -> None:  # noqa: B027 - a local engine needs no second copy
        """Keep a copy of the job's record where a watcher on another machine finds it."""

    def stored_record(self, job_id: str) -> str | None:
        return None
