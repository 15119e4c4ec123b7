"""The files of an input on this machine, for nodes that do not see it."""

from __future__ import annotations

import os
from pathlib import Path

from prefect_trainer.node import files, links
from prefect_trainer.node.bootstrap.workdir import MANIFEST, OUR_FOLDER
from prefect_trainer.storage.outputs import Output


def output_around(path: Path) -> Path | None:
    """The job's output that it lies in. A job's links must not bring this machine's other files to another."""
    return next((folder for folder in (path, *path.parents) if os.path.exists(folder / MANIFEST)), None)


def tree(root: Path) -> list[Path]:
    """A file, or a folder and all in it. A user's own links are followed."""
    if output := output_around(root):
        under = "" if root == output else str(root.relative_to(output))
        names = files.walk(output, under, leave_out=lambda name: name == OUR_FOLDER)[0]
        return [*([root] if root.is_dir() else []), *(output / name for name in sorted(names))]
    return links.followed(root)


def upload_once(root: Path, cache: Output) -> None:
    if not cache.listing("is-whole").sizes:
        cache.put({f"whole/{path.relative_to(root.parent)}": path for path in tree(root) if path.is_file()})
        cache.write("is-whole", b"")
