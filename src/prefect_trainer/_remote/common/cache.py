"""Cached folders that check themselves. Scratch disks are purged file by file, and jobs write where they should not.

An entry is a link to a folder beside it, which holds a listing of its files. One that differs from its listing is made
again in a new folder, since a running job may still use the old one.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from prefect_trainer._remote.common import files
from prefect_trainer._remote.common.workdir import digest_of

LISTING = ".prefect-trainer-listing"


def find(entry: Path) -> Path | None:
    """The entry's folder, if that is as it was made. It is marked as used."""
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


def new_folder(entry: Path) -> Path:
    """A name for the entry's next folder."""
    return entry.with_name(f"{entry.name}-{os.urandom(4).hex()}")


def publish(entry: Path, folder: Path, digests: Mapping[str, str] | None = None) -> Path:
    """With `digests` of its files, a change that keeps a file's size and time is found too."""
    _write_listing(folder, digests or {})
    files.write_atomically(entry, lambda link: link.symlink_to(folder.name))
    return folder


def content_of(folder: Path) -> Path:
    """For an entry that holds one file or folder."""
    return next(path for path in folder.iterdir() if not path.name.startswith(".prefect-trainer-"))


def _write_listing(folder: Path, digests: Mapping[str, str]) -> None:
    content = json.dumps({"format": 1, "files": _states(folder, digests), "digests": digests})
    files.write_atomically(folder / LISTING, lambda path: path.write_text(content))


def _states(folder: Path, digests: Mapping[str, str]) -> dict[str, list[int]]:
    """A change of owner or label moves the ctime too, so that counts only where a digest can settle it."""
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
