"""Helpers for a disk that other machines share: it shows their changes late, and its locks mean nothing."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path


def refresh(folder: Path) -> None:
    """Make this machine forget its listing of a folder, which a network file system does when the folder changes."""
    with suppress(OSError):
        os.utime(folder)


def refresh_tree(folder: Path) -> None:
    refresh(folder)
    for parent, folders, _ in os.walk(folder):
        for name in folders:
            refresh(Path(parent, name))


def appear(paths: list[str], timeout: float) -> bool:
    """Wait for paths that another machine has written. Return whether all appeared in time."""
    deadline = time.monotonic() + timeout
    while (absent := [path for path in paths if not os.path.exists(path)]) and time.monotonic() < deadline:
        for folder in reversed(Path(absent[0]).parents):
            refresh(folder)
        time.sleep(0.05)
    return not absent
