"""Small disks that can really be filled, or made read-only. Mounting one needs root."""

import subprocess
from contextlib import contextmanager, suppress

from support.waiting import missing, until


@contextmanager
def small(folder, size="16m"):
    folder.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tests", folder], capture_output=True).returncode:
        missing("needs the right to mount a tmpfs")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def full(disk):
    """Someone else takes all the room, for the length of the block."""
    with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))
    try:
        yield
    finally:
        (disk / "filler").unlink()


@contextmanager
def read_only(folder):
    """For root too. Processes that are inside the folder already, and containers, can still write."""
    subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def remounted_read_only(disk):
    """For everyone, as after an error of the disk. It is refused while a file is open for writing."""
    until(lambda: not subprocess.run(["mount", "-o", "remount,ro", disk], capture_output=True).returncode)
    try:
        yield
    finally:
        subprocess.run(["mount", "-o", "remount,rw", disk], check=True)
