"""Each node is a keeper process with its supervisor. A folder for each job stands in for an engine's labels."""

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
from pathlib import Path
from typing import Any

import psutil

from prefect_trainer.engines.base import Engine, Launch, NodeState
from prefect_trainer.engines.inputs import check_inputs, fetch_inputs, input_paths
from prefect_trainer.engines.process import claims
from prefect_trainer.engines.process.venvs import environment_with
from prefect_trainer.local import owners
from prefect_trainer.local.home import home, write_whole
from prefect_trainer.local.waiting import Progress
from prefect_trainer.node import keeper, machine, protocol
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.planning.staging import START
from prefect_trainer.spec.backends import ProcessSettings
from prefect_trainer.spec.errors import InvalidJob, SetupError

_MARK = "TRAINER_PROCESS_LABEL"  # in the environment of all that a node starts


class ProcessEngine(Engine):
    name = "process"
    settings: ProcessSettings

    def __init__(self, settings: ProcessSettings) -> None:
        self.settings = settings
        self._root = home("processes")

    def check(self, plan: Plan) -> list[str]:
        job = plan.job
        if job.mounts:
            raise InvalidJob("mounts: the process backend has no containers. Use `inputs`, or a container backend.")
        self._python()
        check_inputs(plan)
        claims.check(plan)
        unused = ["image"] * job._names_an_image()
        limits = ("cpus", "memory", "shm")
        unused += [f"resources.{name}" for name in limits if any(getattr(g.resources, name) for g in plan.groups)]
        warnings = [f"The process backend has no containers, so it does not apply {', '.join(unused)}."] * bool(unused)
        if shutil.which("nvidia-smi") and not any(group.resources.gpus for group in plan.groups):
            warnings.append("This job asks for no GPUs, so it sees none. Set resources.gpus to use them.")
        return warnings

    def render(self, launch: Launch) -> list[dict[str, Any]]:
        launch.inputs = {name: Path(source) for name, source in launch.plan.inputs.items()}
        claims.suppose_all_free(launch)
        return [
            {"process": name, "argv": self._argv(launch), "env": self._env(launch, group, index, port=0)}
            for group in launch.plan.groups
            for index, name in enumerate(group.node_names())
        ]

    def provision(self, launch: Launch, progress: Progress) -> None:
        launch.inputs = fetch_inputs(launch, progress)
        for name, place in input_paths(launch.inputs, str(launch.plan.work)).items():
            _link(Path(place), launch.inputs[name])
        launch.memo.pop("python", None)
        if launch.plan.requirements:
            launch.memo["python"] = str(environment_with(self._python(), launch, progress))

    def claim_gpus(self, launch: Launch, progress: Progress) -> str | None:
        return claims.claim(launch)

    def start(self, launch: Launch, progress: Progress) -> None:
        plan = launch.plan
        folder = self._root / plan.id / str(launch.attempt)
        folder.mkdir(parents=True)
        write_whole(folder.parent / "labels.json", json.dumps(launch.labels))
        # The head inherits its socket, so no other job can take the port meanwhile.
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            port = listener.getsockname()[1]
            for group in plan.groups:
                for index, name in enumerate(group.node_names()):
                    env = {**os.environ, **self._env(launch, group, index, port)}
                    env |= {keeper.STATUS_FILE: str(folder / f"{name}.status"), _MARK: str(folder.parent)}
                    inherited = claims.descriptors(plan.id, launch.gpus.get(name, []))
                    if (group, index) == (plan.groups[0], 0):
                        env[protocol.LINK_FD] = str(listener.fileno())
                        inherited.append(listener.fileno())
                    self._spawn(self._argv(launch), env, inherited, folder / name)

    def nodes(self, job_id: str, attempt: int | None = None) -> dict[str, NodeState]:
        return {path.stem: _state(path) for path in self._root.glob(f"{job_id}/{attempt or '*'}/*.owner")}

    def follow(self, job_id: str, attempt: int, node: str, since: float | None) -> Iterator[bytes]:
        base = self._root / job_id / str(attempt) / node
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
        while any(node.phase == "running" for node in self.nodes(job_id).values()) and time.monotonic() < deadline:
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

    def _python(self) -> str:
        python = shutil.which(os.path.expanduser(self.settings.python or sys.executable))
        if not python:
            raise InvalidJob(f"python: {self.settings.python} is not a program on this machine")
        return os.path.abspath(python)

    def _argv(self, launch: Launch) -> list[str]:
        return [launch.memo.get("python") or self._python(), str(launch.plan.bundle / START)]

    def _env(self, launch: Launch, group: Group, index: int, port: int) -> dict[str, str]:
        plan, gpus = launch.plan, launch.gpus.get(f"{group.role}-{index}", [])
        # A `command` finds the nodes' Python and its tools first.
        tools = dict.fromkeys(os.path.dirname(python) for python in (self._argv(launch)[0], self._python()))
        env = {"PATH": os.pathsep.join([*tools, os.environ.get("PATH", os.defpath)]), "CUDA_VISIBLE_DEVICES": ""}
        env |= launch.env(group)
        if gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        inputs = input_paths(launch.inputs, str(plan.work))
        return env | launch.node_env(
            group, index, hosts="127.0.0.1", port=port, output=plan.output, work=str(plan.work), inputs=inputs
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


def _link(place: Path, target: Path) -> None:
    if place.is_symlink():
        place.unlink()
    elif place.is_dir() and not any(place.iterdir()):
        place.rmdir()
    elif place.exists():
        raise SetupError(f"inputs: {place} is in the way. Give the input another name.")
    if place.parent.is_symlink():
        place.parent.unlink()
    place.parent.mkdir(exist_ok=True)
    place.symlink_to(target)
