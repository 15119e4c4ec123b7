"""The lock files by which all users of a machine share its GPUs, and queue for them."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FOLDER = Path("/tmp/prefect-trainer-gpus")  # not the user's own temporary folder: all users must meet here


@contextmanager
def turn(folder: Path) -> Iterator[None]:
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o1777)
    descriptor = _open(folder / "turn")
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a process that is being started may have the descriptor too
        os.close(descriptor)


def try_lock(folder: Path, gpu: str) -> int | str:
    """Try to lock a GPU. Return the descriptor that holds the lock, or the id of the job that already has it."""
    descriptor = _open(folder / gpu)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.read(descriptor, 200).decode(errors="replace")
        os.close(descriptor)
        return holder
    return descriptor


def sign(descriptor: int, job_id: str) -> None:
    os.ftruncate(descriptor, 0)
    os.pwrite(descriptor, job_id.encode(), 0)


def tickets(folder: Path) -> list[bytes]:
    """Return the content of each queue ticket that someone keeps locked, and remove the others."""
    found = []
    for path in folder.glob("ticket-*"):
        with suppress(OSError), open(os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()  # its client is gone
            except BlockingIOError:
                found.append(file.read(1 << 16))
    return found


class Tickets:
    """The tickets that this process holds in the queue for GPUs, by job."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Path, int]] = {}

    def take(self, folder: Path, job_id: str, content: bytes) -> None:
        self.give_back(job_id)
        path = folder / f"ticket-{os.urandom(16).hex()}"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self._kept[job_id] = path, descriptor
        os.fchmod(descriptor, 0o644)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, content)

    def give_back(self, job_id: str) -> None:
        if held := self._kept.pop(job_id, None):
            os.close(held[1])
            held[0].unlink(missing_ok=True)


def _open(path: Path) -> int:
    # In a sticky folder Linux refuses O_CREAT on another user's file, so creating and opening are apart.
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o666)
        return descriptor
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    if os.fstat(descriptor).st_nlink > 1:
        raise PermissionError(f"{path} is a link to another file")
    return descriptor
