"""Our folder on the launching machine, and safe ways to write in it."""

from __future__ import annotations

import os
import uuid
from pathlib import Path


def home(*parts: str) -> Path:
    """A folder under $PREFECT_TRAINER_HOME, created if absent."""
    root = Path(os.environ.get("PREFECT_TRAINER_HOME") or "~/.prefect-trainer").expanduser().absolute()
    folder = root.joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_whole(path: Path, text: str, *, sync: bool = False) -> None:
    """Replace a file so that a reader, or a crash, meets either the old text or the new."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    partial.replace(path)
