"""Removing the shared memory that a node's processes have made, and no one else's. It outlives a killed process."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

FOLDER = "/dev/shm"
NOTES = "shared-memory"  # in the node's private folder: a line for each segment, with its inode and its name
TIME_FOR_MANAGER = 4


def note_segments(module: Any, folder: str) -> None:
    """Patch `multiprocessing.shared_memory` in a rank, to record the segments that it creates.

    A segment that it only attaches to is another's.
    """
    real = module.SharedMemory.__init__

    def __init__(self: Any, name: str | None = None, create: bool = False, *more: Any, **options: Any) -> None:
        real(self, name, create, *more, **options)
        if create:
            _note(folder, self.name)

    module.SharedMemory.__init__ = __init__


def note_semaphores(module: Any, folder: str) -> None:
    """Patch `multiprocessing.resource_tracker` in a rank, to record the semaphores that it registers.

    The tracker is killed with the ranks before it can remove them.
    """
    real = module.register

    def register(name: str, kind: str) -> None:
        real(name, kind)
        if kind == "semaphore":
            _note(folder, f"sem.{name.lstrip('/')}")

    module.register = register


def remove(folder: Path, pids: Iterable[int] = ()) -> None:
    """Remove the recorded segments and semaphores, and the segments that torch has named after these processes.

    Give only `pids` that are the machine's own, not a container's.
    """
    with suppress(OSError):
        for line in (folder / NOTES).read_text().splitlines():
            inode, _, name = line.partition(" ")
            with suppress(OSError):
                if "/" not in name and str(os.lstat(f"{FOLDER}/{name}").st_ino) == inode:
                    os.unlink(f"{FOLDER}/{name}")
    prefixes = tuple(f"torch_{pid}_" for pid in pids)
    with suppress(OSError):
        for name in os.listdir(FOLDER) if prefixes else ():
            with suppress(OSError):
                if name.startswith(prefixes):
                    os.unlink(f"{FOLDER}/{name}")


def let_torch_remove_its_own(spare: int | None) -> None:
    """Kill all descendants but `spare` and torch's shared-memory manager, and wait for the manager to clean up.

    This is for a container that shares /dev/shm, where another's processes have the same ids as ours. torch's manager
    knows its segments, and removes them 2 s after their last user has died.
    """
    from prefect_trainer._remote.common import machine  # ranks need none of this

    def is_manager(pid: int) -> bool:
        return machine.name_of(pid).startswith("torch_shm_manag")

    deadline = time.monotonic() + TIME_FOR_MANAGER
    while time.monotonic() < deadline and any(map(is_manager, pids := machine.descendants())):
        for pid in pids:
            if pid != spare and not is_manager(pid):
                machine.send_signal(pid, signal.SIGKILL)
        time.sleep(0.05)


def _note(folder: str, name: str) -> None:
    with suppress(OSError), open(f"{folder}/{NOTES}", "a") as notes:
        notes.write(f"{os.stat(f'{FOLDER}/{name}').st_ino} {name}\n")
