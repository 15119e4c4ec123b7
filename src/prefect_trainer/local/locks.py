"""Locks among this machine's processes and threads. The system frees one when its holder dies."""

from __future__ import annotations

import fcntl
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock


def locked(path: Path, timeout: float = -1) -> AbstractContextManager[object]:
    """Return a context manager that holds a file lock.

    It raises `filelock.Timeout` after `timeout` seconds, if one is given.
    """
    return FileLock(path, timeout, poll_interval=0.01, preserve_lock_file=True, fallback_to_soft=False)


# filelock can neither look at a lock without taking it, nor hand one to another process.


def is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, PermissionError):  # another user's is out of our sight
        pass
    return False


@contextmanager
def locked_for_a_child(path: Path) -> Iterator[int | None]:
    """Take a lock and yield its descriptor, or None if the lock is already held.

    The lock stays held for as long as a process that inherits the descriptor lives.
    """
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            descriptor = file.fileno()
        except BlockingIOError:
            descriptor = None
        yield descriptor
