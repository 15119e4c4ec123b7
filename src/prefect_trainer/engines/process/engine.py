"""Each node is a keeper process with its agent. A folder for each job stands in for an engine's labels."""

from __future__ import annotations

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from prefect_trainer.engines import gpus
from prefect_trainer.engines.base import Engine, Finding, Gpus, Launch, NodeState, Provision, Waiting
from prefect_trainer.engines.inputs import check_inputs, fetch_inputs
from prefect_trainer.engines.process import claims
from prefect_trainer.engines.process.venvs import environment_with
from prefect_trainer.local import owners
from prefect_trainer.local.home import home, write_whole
from prefect_trainer.local.waiting import Progress
from prefect_trainer.node.agent import machine
from prefect_trainer.node.bootstrap import keeper
from prefect_trainer.node.bootstrap.order import START
from prefect_trainer.node.spec import HEAD, LINK_FD
from prefect_trainer.spec.backends import ProcessSettings
from prefect_trainer.spec.errors import InvalidJob, SetupError
from prefect_trainer.storage.records import Handle, Record
from prefect_trainer.storage.workspace import Workspace

_MARK = "TRAINER_PROCESS_LABEL"  # in the environment of all that a node starts
_PROBE = "import importlib.util as u, platform; print(platform.python_version(), bool(u.find_spec('torch')))"


@dataclass(frozen=True, kw_only=True)
class ProcessProvision(Provision):
    python: str
    path: str  # the nodes' PATH
    inputs: dict[str, str]
    gpus: list[str]  # this machine's. nvidia-smi can take seconds, so a job that waits asks it once.


@dataclass(frozen=True)
class Request:
    process: str  # the node's name
    argv: list[str]
    env: dict[str, str]  # over ours


class ProcessEngine(Engine[Workspace, ProcessProvision, Request]):
    name = "process"
    settings: ProcessSettings

    def __init__(self, settings: ProcessSettings) -> None:
        self.settings = settings

    @cached_property
    def _root(self) -> Path:
        return home("processes")

    def workspace(self, record: Record) -> Workspace:
        return Workspace(record)

    def check(self, launch: Launch[Workspace]) -> list[str]:
        plan, warnings = launch.plan, []
        if plan.job.mounts:
            raise InvalidJob("mounts: the process backend has no containers. Use `inputs`, or a container backend.")
        self._python()
        check_inputs(plan)
        claims.check(plan)
        unused = ["image"] if plan.job._names_an_image() else []
        limits = ("cpus", "memory", "shm")
        unused += [f"resources.{name}" for name in limits if any(getattr(g.resources, name) for g in plan.groups)]
        if unused:
            warnings.append(f"The process backend has no containers, so it does not apply {', '.join(unused)}.")
        if shutil.which("nvidia-smi") and not gpus.wants_gpus(plan):
            warnings.append("This job asks for no GPUs, so it sees none. Set resources.gpus to use them.")
        return warnings

    def preview(self, launch: Launch[Workspace]) -> list[dict[str, Any]]:
        inputs = {name: Path(source) for name, source in launch.plan.inputs.items()}
        provision = self._provision(launch, self._python(), inputs)
        all_free = gpus.assign(launch.plan, provision.gpus, provision.gpus) or {}
        return [asdict(request) for request in self.render(replace(launch, gpus=all_free), provision)]

    def provision(self, launch: Launch[Workspace], progress: Progress) -> ProcessProvision:
        inputs, python = fetch_inputs(launch, progress), self._python()
        launch.workspace.link_inputs(inputs)
        if launch.plan.requirements:
            python = environment_with(python, launch, progress)
        return self._provision(launch, python, inputs)

    def claim_gpus(self, launch: Launch[Workspace], provision: ProcessProvision) -> Gpus | Waiting:
        return claims.claim(launch.plan, provision.gpus) if gpus.wants_gpus(launch.plan) else {}

    def render(self, launch: Launch[Workspace], provision: ProcessProvision) -> list[Request]:
        requests = []
        for group in launch.plan.groups:
            for index, name in enumerate(group.node_names()):
                env = {"PATH": provision.path, "CUDA_VISIBLE_DEVICES": ""} | launch.env(group)
                if launch.gpus.get(name):
                    env["CUDA_VISIBLE_DEVICES"] = ",".join(launch.gpus[name])
                env |= launch.node_env(group, index, provision.inputs)
                requests.append(Request(name, [provision.python, f"{launch.workspace.bundle}/{START}"], env))
        return requests

    def submit(self, launch: Launch[Workspace], requests: list[Request], progress: Progress) -> Handle:
        folder = self._root / launch.plan.id / str(launch.attempt)
        folder.mkdir(parents=True)
        write_whole(folder.parent / "labels.json", json.dumps(launch.labels))
        # The head inherits its socket, so no other job can take the port meanwhile.
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            for request in requests:
                base = folder / request.process
                env = {**os.environ, **request.env, HEAD: "{}:{}".format(*listener.getsockname())}
                env |= {keeper.STATUS_FILE: f"{base}.status", _MARK: str(folder.parent)}
                inherited = claims.descriptors(launch.plan.id, launch.gpus.get(request.process, []))
                if request is requests[0]:
                    env[LINK_FD] = str(listener.fileno())
                    inherited.append(listener.fileno())
                self._spawn(request.argv, env, inherited, base)
        return Handle(job=launch.plan.id, attempt=launch.attempt)

    def poll(self, handle: Handle) -> dict[str, NodeState]:
        return {path.stem: _state(path) for path in self._root.glob(f"{handle.job}/{handle.attempt or '*'}/*.owner")}

    def follow(self, handle: Handle, node: str, since: float | None) -> Iterator[bytes]:
        base = self._root / handle.job / str(handle.attempt) / node
        with suppress(FileNotFoundError), open(f"{base}.out", "rb", buffering=0) as output:
            owner, quiet_since, checked = Path(f"{base}.owner").read_text(), time.monotonic(), 0.0
            while True:
                if chunk := output.read(1 << 18):
                    quiet_since = time.monotonic()
                    yield chunk
                    continue
                if time.monotonic() - checked > 1 or os.path.exists(f"{base}.status"):
                    checked = time.monotonic()
                    if not owners.is_alive(owner):
                        return
                time.sleep(min(0.01 + (time.monotonic() - quiet_since) / 100, 0.2))

    def ask_to_stop(self, job_id: str) -> None:
        self._signal(job_id, signal.SIGTERM)

    def kill(self, job_id: str) -> None:
        self._signal(job_id, keeper.KILL_NODE)

    def remove_nodes(self, job_id: str) -> None:
        folder = self._root / job_id
        self.kill(job_id)
        deadline = time.monotonic() + 5
        while not all(node.is_over for node in self.poll(Handle(job=job_id)).values()) and time.monotonic() < deadline:
            time.sleep(0.005)
        if sys.platform != "linux" or any(
            not path.with_suffix(".status").exists() for path in folder.glob("*/*.owner")
        ):
            _kill_marked(str(folder))
        for attempt in folder.glob("[0-9]*"):
            shutil.rmtree(attempt)

    def remove(self, job_id: str, *, keep_nodes: bool = False, keep_output: bool = False) -> None:
        if not keep_nodes:
            self.remove_nodes(job_id)
            shutil.rmtree(self._root / job_id, ignore_errors=True)
        claims.release(job_id)

    def jobs(self) -> dict[str, dict[str, str]]:
        found = {}
        for path in self._root.glob("*/labels.json"):
            with suppress(FileNotFoundError):
                found[path.parent.name] = json.loads(path.read_bytes())
        return found

    def examine(self, has_gpus: bool) -> Iterator[Finding]:
        python = self.settings.python or sys.executable
        try:
            output = subprocess.check_output([os.path.expanduser(python), "-c", _PROBE], text=True, timeout=60)
            version, has_torch = output.split()[-2:]
        except (OSError, ValueError, subprocess.SubprocessError):
            remedy = "Set the backend's `python` to an interpreter of Python 3.9 or newer."
            yield Finding(check=self.name, status="failed", found=f"{python} does not run", remedy=remedy)
            return
        if has_torch == "True":
            yield Finding(check=self.name, found=f"Python {version}, with torch")
        else:
            remedy = f"For PyTorch jobs, run `{python} -m pip install torch`, or put torch in the job's `packages`."
            yield Finding(check=self.name, status="warning", found=f"Python {version}, without torch", remedy=remedy)

    def _python(self) -> str:
        python = shutil.which(os.path.expanduser(self.settings.python or sys.executable))
        if not python:
            raise InvalidJob(f"python: {self.settings.python} is not a program on this machine")
        return os.path.abspath(python)

    def _provision(self, launch: Launch[Workspace], python: str, inputs: dict[str, Path]) -> ProcessProvision:
        tools = dict.fromkeys(map(os.path.dirname, (python, self._python())))  # a `command` finds these first
        return ProcessProvision(
            python=python,
            path=os.pathsep.join([*tools, os.environ.get("PATH", os.defpath)]),
            inputs=launch.workspace.input_paths(inputs),
            gpus=claims.present() if gpus.wants_gpus(launch.plan) else [],
        )

    def _spawn(self, argv: list[str], env: dict[str, str], inherited: list[int], base: Path) -> None:
        with open(f"{base}.out", "ab") as output:
            try:
                process = subprocess.Popen(
                    argv,
                    env=env,
                    cwd=base.parent,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=inherited,
                    start_new_session=True,
                )
            except OSError as error:
                raise SetupError(f"cannot start {argv[0]}: {error.strerror}") from None
        write_whole(Path(f"{base}.owner"), owners.identify(process.pid))
        threading.Thread(target=process.wait, daemon=True).start()

    def _signal(self, job_id: str, number: int) -> None:
        for path in self._root.glob(f"{job_id}/*/*.owner"):
            if owners.is_alive(owner := path.read_text()):
                machine.send_signal(owners.pid_of(owner), number)


def _state(owner_file: Path) -> NodeState:
    status = owner_file.with_suffix(".status")
    with suppress(FileNotFoundError):
        if owners.is_alive(owner_file.read_text()):
            return NodeState("running")
        return NodeState("exited", int(status.read_text() or 128 + signal.SIGKILL))
    return NodeState("exited", 128 + signal.SIGKILL)


def _kill_marked(mark: str) -> None:
    """For when a keeper could not do its work."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == mark:
                process.kill()
