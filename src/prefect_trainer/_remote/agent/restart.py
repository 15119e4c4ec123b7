"""Restarting in place. After a failure the agent becomes a fresh one, which waits a while for the watcher's order.

It is the same process, so the node's container or pod goes on, and its preloaded modules stay. Nothing else does.
"""

from __future__ import annotations

import glob
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from prefect_trainer._remote.agent import exec_client, usage
from prefect_trainer._remote.agent.preload.client import Preloader
from prefect_trainer._remote.agent.rank_server import is_ours
from prefect_trainer._remote.common import files
from prefect_trainer._remote.protocol.bundle_layout import START
from prefect_trainer._remote.protocol.data import data
from prefect_trainer._remote.protocol.spec import LINK_FD, SPEC, NodeSpec

VARIABLE = "TRAINER_RESTART"
ACCEPTED = "accepted"
RESTART_TIMEOUT = 10  # then the node leaves, and frees its GPUs
TIME_TO_FREE, IN_USE = 5, 1 << 30  # a GPU's memory
_SET_BY_ENGINES = ("PATH", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")


@data
class Leftover:
    """What one agent hands to the next."""

    exit_code: int
    frames: int  # how many were written
    gpus: list[str]
    preloader: Preloader | None
    head_socket: int | None
    folder: str = ""
    files: str | None = None  # of its spool
    orders_socket: int = -1
    holds_files: bool = False

    @classmethod
    def take(cls) -> Leftover | None:
        if not (text := os.environ.pop(VARIABLE, None)):
            return None
        fields = json.loads(text)
        return cls(**{**fields, "preloader": fields["preloader"] and Preloader(**fields["preloader"])})


def address() -> str:
    return f"{exec_client.name()}-again"


def listen() -> int:
    """Before the last frame, so that an order which follows it finds someone."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{address()}")
    listener.listen()
    return listener.detach()


def become_fresh(leftover: Leftover, env: dict[str, str], close: Callable[[], bool]) -> None:
    """`env` is what this agent started with. If `close` cannot end all of it, it is executed anew, which is slower."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # a container's first process would never see it
    env = {**env, exec_client.NAME: exec_client.name()}
    env |= {LINK_FD: str(leftover.head_socket)} if leftover.head_socket else {}
    if close():
        os.environ.clear()
        os.environ.update(env)
        return
    for descriptor in (
        leftover.orders_socket,
        leftover.head_socket,
        leftover.preloader and leftover.preloader.descriptor,
    ):
        if descriptor:
            os.set_inheritable(descriptor, True)
    env[VARIABLE] = json.dumps(asdict(leftover))
    os.execve(sys.executable, [sys.executable, str(Path(__file__).parents[3] / START)], env)


def wait_for_order(leftover: Leftover) -> bool:
    """Whether one came, and our variables are now those of the next attempt."""
    signal.signal(signal.SIGTERM, lambda *_: None if leftover.holds_files else os._exit(leftover.exit_code))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    for name in os.listdir(leftover.folder):
        if name != "home" and not name.startswith("link-"):
            _remove(Path(leftover.folder, name))
    is_clean = _gpus_are_free(leftover.gpus)
    with suppress(OSError, ValueError), socket.socket(fileno=leftover.orders_socket) as listener:
        listener.settimeout(RESTART_TIMEOUT)
        with listener.accept()[0] as watcher:
            if not (is_clean and is_ours(watcher)):
                return False
            watcher.settimeout(RESTART_TIMEOUT)
            order = json.loads(watcher.makefile("rb").readline())
            if NodeSpec.parse(os.environ[SPEC]).shm == "own":
                for path in glob.glob("/dev/shm/*"):
                    _remove(Path(path))
            _apply(order["spec"], order["env"])
            watcher.sendall(f"{ACCEPTED}\n".encode())
            return True
    return False


def _apply(changes: dict[str, Any], env: dict[str, str]) -> None:
    before = NodeSpec.parse(os.environ[SPEC])
    for name in set(before.copied) - set(_SET_BY_ENGINES):
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in env.items() if name not in _SET_BY_ENGINES})
    os.environ[SPEC] = replace(before, **changes, warnings=[]).text()


def _gpus_are_free(gpus: list[str]) -> bool:
    deadline = time.monotonic() + TIME_TO_FREE
    while gpus and any((gpu.memory or 0) > IN_USE for gpu in usage.sample_gpus(gpus)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _remove(path: Path) -> None:
    with suppress(OSError):
        files.remove_tree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
