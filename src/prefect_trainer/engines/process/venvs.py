"""A cached virtual environment for each interpreter and list of packages, over that interpreter's own packages."""

from __future__ import annotations

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from prefect_trainer.engines.base import Launch
from prefect_trainer.local.home import home
from prefect_trainer.local.locks import locked
from prefect_trainer.local.waiting import Progress
from prefect_trainer.node.bootstrap import packages


def environment_with(python: str, launch: Launch[Any], progress: Progress) -> str:
    """The interpreter of an environment that holds the plan's packages."""
    ready = home("environments") / launch.plan.packages_key(f"{python} {os.path.getmtime(python)}")
    while not ready.exists():
        try:
            with locked(ready.with_suffix(".lock"), timeout=0.2):
                if not ready.exists():
                    _build(python, ready, launch, progress)
        except Timeout:
            progress.note("Waiting for another job that installs the same packages")
            progress.check()
    with suppress(OSError):
        os.utime(ready)  # for `prune --outputs`
    return str(ready.resolve() / "bin" / "python")


def _build(python: str, ready: Path, launch: Launch[Any], progress: Progress) -> None:
    """Each try has a folder of its own, since the pip of a killed launcher may still be writing to the last."""
    progress.note("Installing packages, once for this Python and list")
    for abandoned in ready.parent.glob(f"{ready.name}-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    folder = ready.with_name(f"{ready.name}-{uuid.uuid4().hex[:6]}")
    try:
        env = os.environ | launch.env(launch.plan.groups[0])
        packages.install(python, launch.plan.requirements, launch.workspace.package_files, folder, env, progress)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    ready.unlink(missing_ok=True)
    ready.symlink_to(folder.name)
