"""Naming the process that holds something, so that others can tell whether it still lives."""

from __future__ import annotations

import getpass
import os
import re
import socket
from pathlib import Path

import psutil

from prefect_trainer.local.debug import ignoring, log_ignored


def _machine() -> str:
    """Identify this machine by host name and PID namespace.

    A container has process ids of its own, even under its host's name.
    """
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else 0}"


def _birth(process: psutil.Process) -> int:
    # Counted from boot, which stays put when the clock is set.
    return round(process.create_time() - psutil.boot_time())


def identify(pid: int | None = None) -> str:
    process = psutil.Process(pid or os.getpid())
    return f"{_machine()} {process.pid} {_birth(process)}"


def person() -> str:
    """Return USER@MACHINE, for people to read."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        log_ignored()
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


def pid_of(owner: str) -> int:
    return int(owner.split()[-2])


def is_alive(owner: str) -> bool | None:
    """Return whether the process that `owner` names is alive, or None if it is on another machine."""
    if not (parts := re.fullmatch(r"(.*) (\d{1,9}) (-?\d+)", owner)) or parts[1] != _machine():
        return None
    _, pid, birth = parts.groups()
    try:
        process = psutil.Process(int(pid))
        return process.status() != psutil.STATUS_ZOMBIE and abs(_birth(process) - int(birth)) <= 2
    except psutil.Error:  # gone, or another user's and hidden from us
        return psutil.pid_exists(int(pid))


def is_suspended(owner: str) -> bool:
    with ignoring(psutil.Error):
        return bool(is_alive(owner)) and psutil.Process(pid_of(owner)).status() == psutil.STATUS_STOPPED
    return False
