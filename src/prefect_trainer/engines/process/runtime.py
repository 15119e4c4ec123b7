"""The host runtime on this machine. It is called directly, where SSH and Slurm call it through a connection."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import psutil

from prefect_trainer._remote.common import secret_names
from prefect_trainer._remote.host.gpu_reservations import GpuReservations
from prefect_trainer._remote.host.jobs import Jobs
from prefect_trainer._remote.host.nodes import Nodes
from prefect_trainer._remote.host.processes import ProcessTable
from prefect_trainer.local import owners
from prefect_trainer.local.debug import ignoring

P = ParamSpec("P")
T = TypeVar("T")

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": f"={_LOOPBACK}"}  # or they take the host name's
_reservations = GpuReservations()  # this process holds a job's GPUs across its attempts


class LocalProcesses(ProcessTable):
    """This machine's processes, read with psutil since it may have no /proc.

    Another home's files could name any process, so with `only_in` a process counts only if it is marked as of that job
    folder.
    """

    marker = "TRAINER_PROCESS_LABEL"

    def __init__(self, only_in: Path | None = None) -> None:
        self._only_in = only_in

    def identify(self, pid: int) -> str:
        return owners.identify(pid)

    def find(self, owner: str) -> int | None:
        with ignoring(psutil.Error):
            process = psutil.Process(owners.pid_of(owner)) if owners.is_alive(owner) else None
            if process and (not self._only_in or process.environ().get(self.marker) == str(self._only_in)):
                return process.pid
        return None

    def is_of_earlier_boot(self, owner: str) -> bool:
        return False

    def marked(self, job_folder: Path) -> list[int]:
        return [pid for pid, folder in self.all_marked() if folder == job_folder]

    def all_marked(self) -> Iterator[tuple[int, Path]]:
        for process in psutil.process_iter():
            with ignoring(psutil.Error):
                if folder := process.environ().get(self.marker):
                    yield process.pid, Path(folder)


class Runtime:
    """The nodes and jobs in a folder that has one for each job."""

    def __init__(self, folder: Path, table: LocalProcesses) -> None:
        env = _ON_LOOPBACK | secret_names.without_prefects(os.environ)
        self.nodes = Nodes(folder, _reservations, table, env)
        self.jobs = Jobs(folder, self.nodes, _reservations)


class ThisMachine:
    """This machine as a `Machine` of `GpuSnapshot`."""

    name = ""

    def call(self, method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(_reservations, *args, **kwargs)
