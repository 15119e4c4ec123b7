"""A cached virtual environment for each interpreter and list of packages, over that interpreter's own packages."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from filelock import Timeout

from prefect_trainer._remote.common import cache, files, secret_names
from prefect_trainer._remote.setup import packages
from prefect_trainer.engines.base import Launch
from prefect_trainer.local.home import home
from prefect_trainer.local.locks import locked
from prefect_trainer.local.waiting import Progress


def environment_with(python: str, launch: Launch[Any], progress: Progress) -> str:
    """The interpreter of an environment that holds the plan's packages."""
    ready = home("environments") / launch.plan.packages_key(f"{python} {os.path.getmtime(python)}")
    while not (folder := cache.find(ready)):
        try:
            with locked(ready.with_suffix(".lock"), timeout=0.2):
                if not cache.find(ready):
                    _build(python, ready, launch, progress)
        except Timeout:
            progress.note("Waiting for another job that installs the same packages")
            progress.check()
    return str(folder / "bin" / "python")


def _build(python: str, ready: Path, launch: Launch[Any], progress: Progress) -> None:
    """Each try has a folder of its own, since the pip of a killed launcher may still be writing to the last."""
    progress.note("Installing packages, once for this Python and list")
    for abandoned in ready.parent.glob(f"{ready.name}-*"):
        if abandoned != ready.resolve() and not (abandoned / cache.LISTING).exists():
            files.discard(abandoned)
    folder = cache.new_folder(ready)
    try:
        env = secret_names.without_prefects(os.environ) | launch.env(launch.plan.groups[0])
        packages.install(python, launch.plan.requirements, launch.workspace.package_files, folder, env, progress)
    except BaseException:
        files.discard(folder)
        raise
    cache.publish(ready, folder)
