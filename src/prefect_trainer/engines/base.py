"""What every engine does, and the data that it is given and gives back."""

from __future__ import annotations

import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from prefect_trainer._remote.common.secret_names import SHORTEST, in_env, may_be_secret
from prefect_trainer._remote.common.text import Masker
from prefect_trainer._remote.protocol.spec import ROLE_RANK, SPEC, NodeSpec
from prefect_trainer._remote.protocol.spec import Group as NodeGroup
from prefect_trainer.local import debug
from prefect_trainer.local.console import Console
from prefect_trainer.local.waiting import Progress
from prefect_trainer.outputs.workspace import Workspace
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.spec.backends import BackendSettings
from prefect_trainer.spec.errors import EngineError
from prefect_trainer.spec.script_fields import from_output
from prefect_trainer.spec.units import seconds
from prefect_trainer.state.places import Place, local_place
from prefect_trainer.state.records import Handle, Record

Gpus = dict[str, list[str]]  # node to UUIDs
W = TypeVar("W", bound=Workspace)


@dataclass(frozen=True)
class NodeState:
    """`queued` waits for admission, which counts toward no time limit. `broken` will never start."""

    phase: Literal["queued", "starting", "running", "exited", "broken"]
    exit_code: int | None = None
    out_of_memory: bool = False
    reason: str = ""
    host: str | None = None  # its machine, where the engine has several
    is_unreachable: bool = False  # the engine has lost contact with that machine, so `phase` is old news

    @property
    def is_over(self) -> bool:
        return self.phase in ("exited", "broken")


@dataclass(frozen=True)
class Waiting:
    """The job's GPUs are not free yet, or it is not its turn."""

    reason: str
    place: int | None = None  # in the queue, from 1


@dataclass(frozen=True)
class SchedulerVerdict:
    """What a scheduler knows of an attempt's end, and its nodes do not."""

    cause: str = ""  # of an interruption
    is_free: bool = False  # it spends no retry
    cancelled_by: str | None = None
    lost_hosts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class NextAttempt:
    """The next attempt, which the job has started by itself."""

    handle: Handle
    time_left: float | None


class Finding(BaseModel):
    """A line of `doctor`. A warning matters only to some jobs. What has failed stops all."""

    check: str
    status: Literal["ok", "warning", "failed"] = "ok"
    found: str
    remedy: str | None = None


class ProvisionAgain(Exception):
    """From `claim_gpus` or `submit`, with nothing left running: the attempt must be made ready anew."""

    def __init__(self, needs_avoided_hosts: bool = False) -> None:
        self.needs_avoided_hosts = needs_avoided_hosts


@dataclass(frozen=True)
class Variables:
    """What a job takes from the launching side at each attempt. None of it is ever stored."""

    copied: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    def masked(self) -> list[str]:
        """The names of those whose values must not be shown."""
        copied = [name for name, value in self.copied.items() if may_be_secret(name) and len(value) >= SHORTEST]
        return [*self.secrets, *copied]

    def masker(self) -> Masker:
        """It knows the launching side's own keys too, which a program that we run here may print."""
        given = [(self.copied | self.secrets)[name] for name in self.masked()]
        debug.add_secrets(given)
        return Masker([*given, *(os.environ[name] for name in in_env(os.environ))])


@dataclass(frozen=True)
class Launch(Generic[W]):
    """One attempt of a plan. `gpus` and `time_left` are settled last, for `render`."""

    plan: Plan
    workspace: W
    attempt: int
    labels: dict[str, str]
    variables: Variables = field(default_factory=Variables)
    image_ids: dict[str, str] = field(default_factory=dict)  # of the job's earlier attempts
    passed_over: list[str] = field(default_factory=list)  # checkpoints not to resume from
    avoided: dict[str, float] = field(default_factory=dict)  # machines that were lost, and until when to keep off each
    has_run: bool = False  # an earlier attempt had started
    spent: dict[str, int] = field(default_factory=dict)  # retries, by budget
    checkpoint: str | None = None  # the newest that is known
    lingers: bool = False  # nodes wait after a failure, since the next attempt may be theirs
    gpus: Gpus = field(default_factory=dict)
    time_left: float | None = None
    neighbours: int | None = None  # how many of the job's nodes share a machine, if neither one nor all
    shm: Literal["own", "the machine's", "shared with containers"] = "the machine's"
    token: str = field(default_factory=lambda: secrets.token_hex(16))

    def env(self, group: Group) -> dict[str, str]:
        return self.variables.copied | group.env | self.variables.secrets

    def node_env(
        self, group: Group, index: int, inputs: dict[str, str] | None = None, alone: bool = False
    ) -> dict[str, str]:
        """The variables that tell a node who it is. Unless it is `alone`, all nodes are taken to share one machine."""
        return {SPEC: self.node_spec(group, index, inputs, alone).text(), ROLE_RANK: str(index)}

    def node_spec(
        self, group: Group, index: int, inputs: dict[str, str] | None = None, alone: bool = False
    ) -> NodeSpec:
        job = self.plan.job
        return NodeSpec(
            job=self.plan.id,
            attempt=self.attempt,
            first_attempt=self.attempt,
            token=self.token,
            role=group.role,
            groups=[self._for_nodes(each) for each in self.plan.groups],
            launcher=self.plan.launcher,
            output=self.workspace.output,
            output_is_kept=self.workspace.is_kept,
            work=self.workspace.work,
            inputs=inputs or {},
            expand=[name for name, value in group.env.items() if re.search(r"\$\{?TRAINER_", value)],
            secrets=self.variables.masked(),
            gpus=self.gpus.get(f"{group.role}-{index}", []),
            cpus=group.resources.cpus,
            neighbours=1 if alone else self.neighbours or sum(each.nodes for each in self.plan.groups),
            time_left=self.time_left,
            start_timeout=seconds(job.start_timeout),
            stall_timeout=seconds(job.stall_timeout) if job.stall_timeout else None,
            progress_timeout=seconds(job.progress_timeout) if job.progress_timeout else None,
            idle_timeout=seconds(job.idle_timeout) if job.idle_timeout else None,
            node_timeout=seconds(job.node_timeout),
            grace_period=seconds(job.grace_period),
            keep_checkpoints=None if job.keep_checkpoints == "all" else job.keep_checkpoints,
            passed_over=self.passed_over,
            checks_gpus=job.gpu_check,
            may_resume=bool(job.resume) or self.has_run,
            only_checkpoints_of=None if job.resume else self.plan.id,
            shm=self.shm,
            holds_files=self.workspace.goes_with_nodes,
            store=self.workspace.store,
            on_network_disk=self.workspace.is_on_network_disk,
            copies_log=not self.workspace.is_seen_by_watcher,
            has_own_disk=self.workspace.has_own_disks,
            instrument=job.instrument,
            checkpoint_glob=job.checkpoint_glob and from_output(job.checkpoint_glob),
            resume_args=job.resume_args,
            metric_patterns=job.metric_patterns,
            preload=job.preload,
            lingers=self.lingers,
            copied=[name for name in self.variables.copied if name not in group.env],
            own_variables=[*group.env, *job.secrets],
        )

    def _for_nodes(self, group: Group) -> NodeGroup:
        asked = group.resources.gpus
        gpus = asked if isinstance(asked, int) else len(self.gpus.get(f"{group.role}-0", ()))
        processes = group.processes or gpus or 1
        return NodeGroup(group.role, group.nodes, processes, group.service, group.per_process, bool(asked))


@dataclass(frozen=True, kw_only=True)
class Provision:
    """What was got for an attempt. Each engine adds what its `render` needs."""

    image_digests: dict[str, str] = field(default_factory=dict)  # by name
    image_ids: dict[str, str] = field(default_factory=dict)


P = TypeVar("P", bound=Provision)
R = TypeVar("R")


class Engine(ABC, Generic[W, P, R]):
    """An engine, with its kinds of workspace, provision and request.

    An attempt is `provision`, `claim_gpus`, `render` and `submit`, each given what the last gave. Every method but
    `submit` is safe to call twice, and all touch only what carries the job's label.
    """

    name: str
    settings: BackendSettings  # with what was detected filled in, so that the same engine is found again
    poll_interval = 0.02  # the least time between two polls
    is_shared = True  # it holds the jobs of all who use it, so they belong in a program's list
    restarts_in_place = False  # by way of `visit`
    has_machines = False  # which can be lost one by one
    notices_loss_after: float = 40  # how long it has waited for a machine when it calls it unreachable

    def place(self, output: str | None, default: str) -> Place:
        """Where a job's files go. `default` is a path below the backend's `output_root`."""
        return local_place(self.settings.output_root, output, default)

    @abstractmethod
    def workspace(self, record: Record) -> W: ...

    @abstractmethod
    def check(self, launch: Launch[W]) -> list[str]:
        """Raise `InvalidJob` for what this engine cannot honour. Returns warnings."""

    @abstractmethod
    def preview(self, launch: Launch[W]) -> list[dict[str, Any]]:
        """For a dry run: all that would be sent, by way of `render`, with nothing provisioned."""

    def create_network(self, plan: Plan, labels: dict[str, str]) -> None:
        """Let the job's nodes reach each other."""

    @abstractmethod
    def provision(self, launch: Launch[W], progress: Progress) -> P:
        """Get the images, packages and inputs, and share the workspace. Raises `SetupError`."""

    def room(self, launch: Launch[W]) -> int | None:
        """How many such nodes the healthy machines could hold, once other jobs have ended. None: not known."""
        return None

    def claim_gpus(self, launch: Launch[W], provision: P) -> Gpus | Waiting:
        """Take the GPUs of all nodes, or none. An engine that has a scheduler leaves it to that."""
        return {}

    @abstractmethod
    def render(self, launch: Launch[W], provision: P) -> list[R]:
        """The requests that start the nodes. It touches nothing."""

    @abstractmethod
    def submit(self, launch: Launch[W], requests: list[R], progress: Progress) -> Handle:
        """Send what `render` gave."""

    @abstractmethod
    def poll(self, handle: Handle) -> dict[str, NodeState]:
        """All the nodes that exist, by name."""

    @abstractmethod
    def follow(self, handle: Handle, node: str, since: float | None) -> Iterator[bytes]:
        """A node's output, from its start or from any point before `since`. It may end early, or yield nothing.

        Raises `EngineError` only if it cannot be opened.
        """

    @abstractmethod
    def read(self, handle: Handle, node: str, tail: int | None) -> Iterator[bytes]:
        """A node's output so far: all of it, or about its last `tail` lines."""

    @abstractmethod
    def find(self, job_id: str) -> Handle | None:
        """The handle of the attempt that has nodes, for someone who lacks the record."""

    @abstractmethod
    def mark_cancelled(self, job_id: str, person: str) -> None:
        """Leave word for the job's watcher, until `remove`."""

    @abstractmethod
    def cancelled_by(self, job_id: str) -> str | None: ...

    @abstractmethod
    def ask_to_stop(self, job_id: str) -> None:
        """Send each node a SIGTERM."""

    @abstractmethod
    def kill(self, job_id: str) -> None:
        """End the nodes now. Their output should stay readable."""

    def visit(self, handle: Handle, node: str, arguments: list[str], console: Console) -> int:
        """Run `exec_client` in a running node, by the engine's own means and rights. Gives its exit code."""
        raise EngineError(f"The {self.name} engine cannot run a command in a node.")

    def remove_images(self, unused_since: float, dry_run: bool) -> Iterator[tuple[str, int]]:
        """Those that we have built and not used since. Gives the name and size of each."""
        yield from ()

    def scheduler_verdict(self, handle: Handle) -> SchedulerVerdict:
        """Of an attempt that has ended, and not succeeded."""
        return SchedulerVerdict()

    def next_attempt(self, handle: Handle, prevent_retry: bool) -> NextAttempt | None:
        """With `prevent_retry`, a job that has not gone on by itself yet waits for `submit` or `remove`."""
        return None

    def abandon(self, handle: Handle, nodes: list[str]) -> None:
        """These nodes' machines do not answer, so nothing is to wait for them to go."""

    @abstractmethod
    def remove_nodes(self, job_id: str) -> None:
        """Remove the nodes of every attempt. The network and the GPUs stay the job's."""

    @abstractmethod
    def remove(self, job_id: str, *, keep_nodes: bool = False, keep_output: bool = False) -> None:
        """Remove all that the job holds. `keep_output` spares storage whose files were not fetched."""

    @abstractmethod
    def jobs(self) -> dict[str, dict[str, str]]:
        """The labels of each job that has anything on this engine, by its id."""

    def everyones_jobs(self) -> dict[str, dict[str, str]]:
        """The same, with those that `prune` has no business with."""
        return self.jobs()

    def store_record(self, record: Record) -> str | None:
        """Keep a copy where other machines find it, if the workspace is not such a place. Returns a warning."""
        return None

    def stored_ids(self) -> list[str]:
        return []

    def stored_record(self, job_id: str) -> Record | None:
        return None

    def examine(self, has_gpus: bool) -> Iterator[Finding]:
        """For `doctor`. `has_gpus` speaks of the launching machine."""
        yield Finding(check=self.name, found=f"answers, and holds {len(self.jobs())} jobs")

    def runs(self, record: Record) -> bool:
        """Whether a job was prepared for this very engine."""
        ours = self.settings.public()
        is_same_place = all(record.backend.get(name) == ours[name] for name in self.settings.address_fields)
        return record.backend_kind == self.settings.kind and is_same_place


AnyEngine = Engine[Any, Any, Any]
