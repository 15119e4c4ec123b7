"""The links in an input, which must give a job the same files wherever it runs."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from prefect_trainer._remote.common.workdir import MANIFEST
from prefect_trainer._remote.protocol.errors import SetupError

MOST_NAMES = 64  # for one folder. Links to folders that hold such links multiply its files.


def outside(root: Path) -> dict[Path, Path]:
    """Return the links that would dangle if the folder were mounted elsewhere, each with its target.

    None count in a job's entire output: its links to its own inputs lead to nothing that it wrote.
    """
    found, top = {}, os.path.realpath(root)
    folders = [top] if os.path.isdir(top) and not os.path.exists(f"{top}/{MANIFEST}") else []
    for folder in folders:
        with suppress(PermissionError, FileNotFoundError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif entry.is_symlink() and _leaves(entry.path, top) and os.path.exists(entry):
                    found[Path(entry)] = Path(os.path.realpath(entry))
    return found


def followed(root: Path) -> list[Path]:
    """List a file, or a folder and all in it, following links.

    Raises `SetupError` if they loop or multiply too much.
    """
    found, names = [root], Counter[str]()
    folders = [(root, [os.path.realpath(root)])] if root.is_dir() else []
    for folder, above in folders:
        for path in sorted(folder.iterdir()):
            if os.path.isdir(path):
                real = os.path.realpath(path)
                names[real] += 1
                if any(Path(each).is_relative_to(real) for each in above):
                    raise SetupError(f"inputs: the link {path} leads to a folder that holds it. Remove the link.")
                if names[real] > MOST_NAMES:
                    raise SetupError(f"inputs: over {MOST_NAMES} links in {root} lead to {real}. Remove them.")
                folders.append((path, [*above, real]))
            if os.path.exists(path):
                found.append(path)
    return found


def _leaves(link: str, top: str) -> bool:
    target = os.readlink(link)
    from_top = os.path.normpath(os.path.join(os.path.relpath(os.path.dirname(link), top), target))
    return os.path.isabs(target) or from_top.split("/")[0] == ".."
