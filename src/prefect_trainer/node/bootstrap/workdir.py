"""Putting a job's code into its working directory: by the launching side, or in a cluster by the first pod to come."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

from prefect_trainer.node.errors import SetupError

OUR_FOLDER = "prefect-trainer"  # in `output`
_MANIFEST = f"{OUR_FOLDER}/code.json"


def shipped(output: Path) -> dict[str, str]:
    """The name and digest of each file that was last written there."""
    manifest = output / _MANIFEST
    return dict(json.loads(manifest.read_bytes())["files"]) if manifest.exists() else {}


def write_code(output: Path, digests: dict[str, str], write: Callable[[str, Path], None]) -> None:
    """Write the files whose source has changed; the others stay as the job left them. One caller at a time."""
    work, before = output.resolve() / "work", shipped(output)
    work.mkdir(exist_ok=True)
    for name, digest in digests.items():
        path = work / name
        if before.get(name) == digest and path.exists():
            continue
        if not path.parent.resolve().is_relative_to(work):
            raise SetupError(f"output: the folder of work/{name} links out of the working directory. Remove the link.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # never write through a link that a job has left
        write(name, path)
    partial = (output / _MANIFEST).with_suffix(".partial")
    partial.write_text(json.dumps({"format": 1, "files": digests}))
    partial.replace(output / _MANIFEST)
