"""The files of an input on this machine, for nodes that do not see it."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from pathlib import Path

from prefect_trainer._remote.common import cache, files, links
from prefect_trainer._remote.common.workdir import MANIFEST, OUR_FOLDER
from prefect_trainer._remote.store.base import FileStore
from prefect_trainer.local.debug import ignoring
from prefect_trainer.local.home import home
from prefect_trainer.spec.errors import SetupError


def output_around(path: Path) -> Path | None:
    """Find the job's output that a path lies in, if any.

    A job's links must not bring this machine's other files to another.
    """
    return next((folder for folder in (path, *path.parents) if os.path.exists(folder / MANIFEST)), None)


def tree(root: Path) -> list[Path]:
    """List a file, or a folder and all in it. A user's own links are followed."""
    if output := output_around(root):
        under = "" if root == output else str(root.relative_to(output))
        names = files.walk(output, under, leave_out=lambda name: name == OUR_FOLDER)[0]
        return [*([root] if root.is_dir() else []), *(output / name for name in sorted(names))]
    return links.followed(root)


def mountable(root: Path) -> Path:
    """Return the input itself or, if links lead out of it, a cached folder with their files.

    In a mount the links would dangle.
    """
    if output_around(root) or not links.outside(root):
        return root
    inputs, paths = home("inputs", "linked"), tree(root)
    facts = {path: path.stat() for path in paths if path.is_file()}
    to_copy = {path for path, each in facts.items() if each.st_dev != inputs.stat().st_dev or not _may_link(each)}
    # A hard link is the same file, and making it moves the ctime.
    states = [
        (each.st_ino, each.st_size, each.st_mtime_ns, path in to_copy and each.st_ctime_ns)
        for path, each in facts.items()
    ]
    entry = inputs / f"version-{hashlib.sha256(repr((paths, states)).encode()).hexdigest()[:24]}"

    def build(folder: Path) -> None:
        if sum(facts[path].st_size for path in to_copy) > shutil.disk_usage(inputs).free / 2:
            raise SetupError(
                f"inputs: links lead out of {root}, and {inputs} has no space for a copy of their files. "
                "Give the folder that holds their targets too."
            )
        for path in paths:
            (target := folder / path.relative_to(root.parent)).parent.mkdir(parents=True, exist_ok=True)
            if path in facts:
                (shutil.copy2 if path in to_copy else os.link)(path.resolve(), target)
            elif path.is_dir():
                target.mkdir(exist_ok=True)

    return cache.get(entry, build) / root.name


def _may_link(facts: os.stat_result) -> bool:
    return os.getuid() in (0, facts.st_uid)


def upload_once(root: Path, cached: FileStore) -> None:
    """Upload an input to its folder in a claim, skipping the files that are there as they were put."""
    paths = {f"whole/{path.relative_to(root.parent)}": path for path in tree(root) if path.is_file()}
    found, listed = cached.listing().states, {}
    if found.pop(cache.LISTING, None):
        with ignoring(ValueError):
            listed = json.loads(cached.read([cache.LISTING])[cache.LISTING])
    if any(name.startswith("whole/") for name in found.keys() - paths.keys()):
        cached.remove_tree()
        found = {}
    if differing := {
        name: path for name, path in paths.items() if name not in found or found[name] != listed.get(name)
    }:
        cached.put(differing)
        cached.write(cache.LISTING, json.dumps(cached.listing("whole").states).encode())
