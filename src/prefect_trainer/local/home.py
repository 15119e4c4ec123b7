"""Our folder on the client's machine, and safe ways to write in it."""

from __future__ import annotations

import errno
import json
import os
from pathlib import Path
from typing import Any

from prefect_trainer._remote.common import files
from prefect_trainer.local.debug import ignoring


def home(*parts: str) -> Path:
    """Return a folder under $PREFECT_TRAINER_HOME that only we can enter.

    It is created if it is absent and the disk has space.
    """
    root = Path(os.environ.get("PREFECT_TRAINER_HOME") or "~/.prefect-trainer").expanduser().absolute()
    folder = root.joinpath(*parts)
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        if parts:  # the root may be a folder that its user has for other things too
            _make_private(root / parts[0])
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
    return folder


def _make_private(folder: Path) -> None:
    folder.mkdir(0o700, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        with ignoring(OSError):  # it is not ours, or its disk is read-only
            folder.chmod(0o700)


def read_notes(path: Path) -> dict[str, Any]:
    """Read a JSON object that we can do without, such as a cache. It is empty if the file is absent or damaged."""
    try:
        notes = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return notes if isinstance(notes, dict) else {}


def write_notes(path: Path, notes: dict[str, Any]) -> None:
    """Write a JSON object for `read_notes`, ignoring OS errors: a full disk must not turn a cache into a failure."""
    with ignoring(OSError):
        files.write_bytes(path, json.dumps({"format": 1, **notes}).encode())
