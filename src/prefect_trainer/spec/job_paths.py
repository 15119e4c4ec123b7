"""The fields of a job that name local files."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.mounts import anchored

if TYPE_CHECKING:
    from prefect_trainer.spec.job import Job, Role


def requirements_file(package: str) -> str | None:
    """The path, if this item of `packages` names a file of requirements."""
    path = re.sub(r"^(-r|--requirement)[ =]*", "", package)
    return path if "://" not in path and (path != package or re.fullmatch(r"[^-].*\.(txt|in|lock)", path)) else None


def default_code_folder(folder: Path) -> Path:
    if folder.resolve() in (Path.home().resolve(), Path("/")):
        raise InvalidJob(f"code: all of {folder} would be shipped. Move the code into a folder, or set `code`.")
    return folder


def anchor(job: Job, folder: Path) -> None:
    """Make a job file's paths absolute, so that the job means the same wherever it is run from."""

    def absolute(path: str) -> str:
        return path if "://" in path else os.path.abspath(folder / os.path.expanduser(path))

    def source_file(path: str) -> str:
        """Left as it is where it names one of `files`, a file inside `code`, or with no code one on the node."""
        return absolute(path) if path not in job.files and (job.code is None or (folder / path).exists()) else path

    given = set(job.model_fields_set)
    parts: list[Job | Role] = [job, *job.roles.values()]
    for what in parts:
        what.script = what.script and source_file(what.script)
        if isinstance(what.function, str) and not _names_module(what.function):
            path, _, name = what.function.rpartition(":")
            what.function = f"{source_file(path)}:{name}"
    if job.code:
        job.code = absolute(job.code)
    elif job.code is None and any(what.module or _names_module(what.function) for what in parts):
        job.code = str(default_code_folder(folder))
    job.output = job.output and absolute(job.output)
    job.inputs = {name: absolute(source) for name, source in job.inputs.items()}
    job.packages = [absolute(file) if (file := requirements_file(item)) else item for item in job.packages]
    job.mounts = anchored(job.mounts, folder)
    job.__pydantic_fields_set__ = given


def _names_module(function: object) -> bool:
    return isinstance(function, str) and not function.rpartition(":")[0].endswith(".py")
