"""Each node is a reaper process with its agent. A folder for each job stands in for an engine's labels."""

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
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import psutil

from prefect_trainer._remote.common import machine, secret_names, spool_reader
from prefect_trainer._remote.protocol.bundle_layout import START
from prefect_trainer._remote.protocol.spec import FILES, HEAD, KILL_NODE, LINK_FD
from prefect_trainer.engines.base import Engine, Finding, Gpus, Launch, NodeState, Provision, Waiting
from prefect_trainer.engines.common import gpus
from prefect_trainer.engines.common.inputs import check_inputs, fetch_inputs
from prefect_trainer.engines.process import exec_here, reservations
from prefect_trainer.engines.process.venvs import environment_with
from prefect_trainer.local import owners
from prefect_trainer.local.console import Console
from prefect_trainer.local.debug import ignoring, log_ignored
from prefect_trainer.local.home import home, read_notes, write_atomically
from prefect_trainer.local.waiting import Progress
from prefect_trainer.outputs.workspace import Workspace
from prefect_trainer.spec.backends import ProcessSettings
from prefect_trainer.spec.errors import EngineError, InvalidJob, SetupError
from prefect_trainer.state.records import Handle, Record

MOST_NODES = 256
_MARK = "TRAINER_PROCESS_LABEL"  # in the environment of all that a node starts
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": f"={_LOOPBACK}"}  # or they take the host name's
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
    is_shared = False
    restarts_in_place = True
    settings: ProcessSettings

    def __init__(self, settings: ProcessSettings) -> None:
        self.settings = settings
        self._elsewhere: dict[str, Path] = {}  # the folders of other homes' jobs

    @cached_property
    def _root(self) -> Path:
        return home("processes")

    def workspace(self, record: Record) -> Workspace:
        return Workspace(record)

    def check(self, launch: Launch[Workspace]) -> list[str]:
        plan, warnings = launch.plan, []
        if (nodes := len(plan.node_names())) > MOST_NODES:
            raise InvalidJob(
                f"nodes: {nodes} is more than the process backend's limit of {MOST_NODES}, since they all run on this "
                "machine. Use processes_per_node, or a cluster."
            )
        if plan.job.mounts:
            raise InvalidJob("mounts: the process backend has no containers. Use `inputs`, or a container backend.")
        self._python()
        check_inputs(plan)
        reservations.check(plan)
        unused = ["dockerfile" if plan.build else "image"] if plan.job._names_an_image() else []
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
        return reservations.claim(launch.plan, provision.gpus) if gpus.wants_gpus(launch.plan) else {}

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
        write_atomically(folder.parent / "labels.json", json.dumps(launch.labels))
        # The head inherits its socket, so no other job can take the port meanwhile.
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            for request in requests:
                base = folder / request.process
                env = {
                    **_ON_LOOPBACK,
                    **secret_names.without_prefects(os.environ),
                    **request.env,
                    HEAD: "{}:{}".format(*listener.getsockname()),
                }
                env |= {FILES: str(base), _MARK: str(folder.parent)}
                inherited = reservations.descriptors(launch.plan.id, launch.gpus.get(request.process, []))
                if request is requests[0]:
                    env[LINK_FD] = str(listener.fileno())
                    inherited.append(listener.fileno())
                self._spawn(request.argv, env, inherited, base)
        return Handle(job=launch.plan.id, attempt=launch.attempt)

    def poll(self, handle: Handle) -> dict[str, NodeState]:
        owner_files = self._folder(handle.job).glob(f"{handle.attempt or '*'}/*.owner")
        return {path.stem: _state(path) for path in owner_files}

    def follow(self, handle: Handle, node: str, since: float | None) -> Iterator[bytes]:
        files = self._files(handle, node)
        with _reading():
            is_live = partial(owners.is_alive, Path(f"{files}.owner").read_text())
            yield from spool_reader.follow(files, lambda: bool(is_live()), since, handle.job not in self._elsewhere)

    def read(self, handle: Handle, node: str, tail: int | None) -> Iterator[bytes]:
        with _reading():
            yield from spool_reader.read(self._files(handle, node), tail)

    def find(self, job_id: str) -> Handle | None:
        attempts = [int(path.name) for path in self._folder(job_id).glob("*") if path.name.isdecimal()]
        return Handle(job=job_id, attempt=max(attempts)) if attempts else None

    def mark_cancelled(self, job_id: str, person: str) -> None:
        with ignoring(FileExistsError, FileNotFoundError):
            (self._folder(job_id) / "cancelled").symlink_to(person)  # which takes no room, and follows no link

    def cancelled_by(self, job_id: str) -> str | None:
        mark = self._folder(job_id) / "cancelled"
        return os.readlink(mark) if mark.is_symlink() else None

    def ask_to_stop(self, job_id: str) -> None:
        self._signal(job_id, signal.SIGTERM)

    def kill(self, job_id: str) -> None:
        self._signal(job_id, KILL_NODE)

    def visit(self, handle: Handle, node: str, arguments: list[str], console: Console) -> int:
        reaper_id = owners.pid_of(Path(f"{self._files(handle, node)}.owner").read_text())
        if handle.job in self._elsewhere and reaper_id not in (
            process.pid for process, _ in _marked(str(self._folder(handle.job)))
        ):
            raise EngineError(f"{node} is not a process that you may inspect.")
        return exec_here.visit(reaper_id, arguments, console)

    def remove_nodes(self, job_id: str) -> None:
        folder = self._root / job_id
        self.kill(job_id)
        deadline = time.monotonic() + 5
        while not all(node.is_over for node in self.poll(Handle(job=job_id)).values()) and time.monotonic() < deadline:
            time.sleep(0.005)
        if sys.platform != "linux" or any(_exit_code(path) is None for path in folder.glob("*/*.owner")):
            for process, _ in _marked(str(folder)):  # a reaper could not do its work
                with ignoring(psutil.Error):
                    process.kill()
        for attempt in folder.glob("[0-9]*"):
            shutil.rmtree(attempt)

    def remove(self, job_id: str, *, keep_nodes: bool = False, keep_output: bool = False) -> None:
        if not keep_nodes:
            self.remove_nodes(job_id)
            with ignoring(FileNotFoundError):
                shutil.rmtree(self._root / job_id)
        reservations.release(job_id)

    def jobs(self) -> dict[str, dict[str, str]]:
        return _labels(self._root.glob("*"))

    def everyones_jobs(self) -> dict[str, dict[str, str]]:
        """Also those of other homes whose processes we have the right to see."""
        folders = {Path(mark) for _, mark in _marked()}
        self._elsewhere |= {folder.name: folder for folder in folders if not (self._root / folder.name).exists()}
        return _labels(self._elsewhere.values()) | self.jobs()

    def examine(self, has_gpus: bool) -> Iterator[Finding]:
        python = self.settings.python or sys.executable
        try:
            answer = subprocess.check_output([os.path.expanduser(python), "-c", _PROBE], text=True, timeout=60)
            version, has_torch = answer.split()[-2:]
        except (OSError, ValueError, subprocess.SubprocessError):
            log_ignored()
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
            gpus=machine.allowed_gpus() if gpus.wants_gpus(launch.plan) else [],
        )

    def _folder(self, job_id: str) -> Path:
        return self._elsewhere.get(job_id) or self._root / job_id

    def _files(self, handle: Handle, node: str) -> Path:
        return self._folder(handle.job) / str(handle.attempt) / node

    def _spawn(self, argv: list[str], env: dict[str, str], inherited: list[int], base: Path) -> None:
        Path(f"{base}.status").write_text("   ")
        with open(f"{base}.out", "ab") as spool:
            try:
                process = subprocess.Popen(
                    argv,
                    env=env,
                    cwd=base.parent,
                    stdin=subprocess.PIPE,
                    stdout=spool,
                    stderr=spool,
                    bufsize=0,
                    pass_fds=inherited,
                    start_new_session=True,
                )
            except OSError as error:
                if error.filename != argv[0]:
                    raise
                raise SetupError(f"cannot start {argv[0]}: {error.strerror}") from None
        owner = owners.identify(process.pid)
        threading.Thread(target=process.wait, daemon=True).start()
        assert process.stdin
        with process.stdin, ignoring(BrokenPipeError):
            write_atomically(Path(f"{base}.owner"), owner)
            process.stdin.write(b".")  # it waits for this

    def _signal(self, job_id: str, number: int) -> None:
        folder = self._folder(job_id)
        pids = [owners.pid_of(owner) for path in folder.glob("*/*.owner") if owners.is_alive(owner := path.read_text())]
        if job_id in self._elsewhere:  # its files are not ours, and could name any process
            pids = [process.pid for process, _ in _marked(str(folder)) if process.pid in pids]
        for pid in pids:
            machine.send_signal(pid, number)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:  # there is no more of it
        pass
    except OSError as error:
        raise EngineError(str(error)) from None


def _state(owner_file: Path) -> NodeState:
    with ignoring(FileNotFoundError):
        if owners.is_alive(owner_file.read_text()):
            return NodeState("running")
    code = _exit_code(owner_file)
    return NodeState("exited", 128 + signal.SIGKILL if code is None else code)


def _exit_code(owner_file: Path) -> int | None:
    with ignoring(FileNotFoundError, ValueError):
        return int(owner_file.with_suffix(".status").read_bytes())
    return None


def _labels(folders: Iterable[Path]) -> dict[str, dict[str, str]]:
    found = {}
    for folder in folders:
        with ignoring(OSError):
            if labels := read_notes(folder / "labels.json"):
                found[folder.name] = labels
    return found


def _marked(only: str | None = None) -> Iterator[tuple[psutil.Process, str]]:
    """The processes of nodes, each with its job's folder."""
    for process in psutil.process_iter():
        with ignoring(psutil.Error):
            if (mark := process.environ().get(_MARK)) and only in (None, mark):
                yield process, mark
