"""Cached folders that check themselves. Scratch disks are purged file by file, and jobs write where they should not.

An entry is a link to a folder beside it, which holds a listing of its files. One that differs from its listing is made
again in a new folder, since a running job may still use the old one.
"""

from __future__ import annotations

import fcntl
import json
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from prefect_trainer._remote.common import files
from prefect_trainer._remote.common.workdir import digest_of

LISTING = ".prefect-trainer-listing"
ABANDONED_AFTER = 3600  # a folder that another machine began to build
_BUILDING = ".building"  # ends the name of a file beside such a folder. It holds the machine's name.


def get(
    entry: Path,
    build: Callable[[Path], object],
    while_waiting: Callable[[], object] = lambda: None,
    digests: Mapping[str, str] | None = None,
) -> Path:
    """Return the entry's folder. If it is missing or has changed, `build` fills a new one, once for all who ask.

    With `digests` of its files, a change that keeps a file's size and time is found too.
    """
    if folder := find(entry):
        return folder
    with turn(entry, while_waiting) as is_locked:
        if folder := find(entry):
            return folder
        _remove_abandoned(entry, is_locked)
        folder = entry.with_name(f"{entry.name}-{os.urandom(4).hex()}")  # a killed builder's child may still write
        (marker := Path(f"{folder}{_BUILDING}")).write_text(os.uname().nodename)
        try:
            folder.mkdir()
            build(folder)
            _write_listing(folder, digests or {})
            marker.unlink()  # it fails if another has taken the folder for abandoned, and so may have emptied it
        except BaseException:
            files.discard(folder)
            marker.unlink(missing_ok=True)
            raise
        files.write_atomically(entry, lambda link: link.symlink_to(folder.name))
        return folder


@contextmanager
def turn(entry: Path, while_waiting: Callable[[], object]) -> Iterator[bool]:
    """Hold the lock for building an entry, once no one else does.

    Yield False on a network disk that has no locks: then two build the entry, each in its own folder.
    """
    entry.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{entry}.lock", "a") as lock:
        is_locked = False
        with suppress(OSError):
            while not (is_locked := _try_lock(lock)):
                while_waiting()
                time.sleep(0.1)
        yield is_locked


def find(entry: Path) -> Path | None:
    """Return the entry's folder and mark it as used, or return None if it is missing or has changed."""
    try:
        folder = entry.with_name(os.readlink(entry))
        listing = json.loads((folder / LISTING).read_bytes())
        then, digests = listing["files"], listing["digests"]
        now = _states(folder, digests)
        touched = [name for name in then.keys() | now.keys() if then.get(name) != now.get(name)]
        if not all(name in digests and digest_of(folder / name) == digests[name] for name in touched):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with suppress(OSError):
        if touched:
            _write_listing(folder, digests)
        os.utime(folder)
    return folder


def content_of(folder: Path) -> Path:
    """Return the path of the one file or folder that an entry holds."""
    return next(path for path in folder.iterdir() if not path.name.startswith(".prefect-trainer-"))


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_abandoned(entry: Path, is_locked: bool) -> None:
    """Remove what builders that were killed have left."""
    for marker in entry.parent.glob(f"*{_BUILDING}"):
        with suppress(OSError):
            folder = marker.with_suffix("")
            is_ours = folder.name.startswith(f"{entry.name}-") and marker.read_text() == os.uname().nodename
            age = time.time() - (folder if folder.exists() else marker).stat().st_mtime
            if (is_ours and is_locked) or age > ABANDONED_AFTER:
                marker.unlink()  # first, so that a builder that does live cannot publish what is left
                files.remove_tree(folder)


def _write_listing(folder: Path, digests: Mapping[str, str]) -> None:
    content = json.dumps({"format": 1, "files": _states(folder, digests), "digests": digests})
    files.write_bytes(folder / LISTING, content.encode())


def _states(folder: Path, digests: Mapping[str, str]) -> dict[str, list[int]]:
    """List the size and times of each file in a folder.

    A change of owner or label moves the ctime too, so that counts only where a digest can settle it.
    """
    states, folders = {}, [""]
    for parent in folders:
        for last in os.listdir(folder / parent):
            if last == "__pycache__" or (not parent and last.startswith(".prefect-trainer-")):
                continue
            facts = os.lstat(f"{folder}/{(name := os.path.join(parent, last))}")
            if stat.S_ISDIR(facts.st_mode):
                folders.append(name)
                states[name] = list[int]()
            else:
                states[name] = [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns if name in digests else 0]
    return states
