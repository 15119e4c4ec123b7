"""Checks an `llm-finetune` job before anything starts, and makes inputs of its model and data."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from prefect_trainer.recipes.finetune.files import data_files
from prefect_trainer.recipes.finetune.settings import FinetuneSettings
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.job import Job
from prefect_trainer.spec.model import explain


def check(job: Job, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Check the settings, and return all of them, for the node, and the job's inputs.

    A setting is None where an input stands for it.
    """
    try:
        settings = FinetuneSettings(**kwargs).model_dump()
    except ValidationError as error:
        raise InvalidJob("\n".join(f"kwargs.{line}" for line in explain(error).splitlines())) from None
    inputs = dict(job.inputs)
    for name in ("model", "dataset", "eval_dataset"):
        given = settings[name]
        if given and name in inputs:
            raise InvalidJob(f"kwargs.{name}: is also in inputs; keep one")
        if not given and name not in inputs and name != "eval_dataset":
            raise InvalidJob(f"inputs.{name}: missing. Fine-tuning needs a model and a dataset, in inputs or kwargs.")
        if given and (source := _source(name, given, job)):
            inputs[name], settings[name] = source, None
        if name in inputs and (path := Path(inputs[name]).expanduser()).exists():
            _check_files(f"{'kwargs' if given else 'inputs'}.{name}", path)
    return settings, inputs


def _source(name: str, given: str, job: Job) -> str | None:
    """Resolve a model or data set setting into an input's source.

    Return None for a path that only the nodes have: in `files`, the image or a mount.
    """
    if re.match(r"(hf|s3|gs|az|pvc)://[^/]", given):
        return given
    if given in job.files:
        return None
    path = os.path.abspath(Path(job._file).parent / os.path.expanduser(given))
    if os.path.exists(path):
        return path
    if os.path.isabs(given) and (job.mounts or job._names_an_image()):
        return None
    if name == "model" and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", given):
        return f"hf://{given}"
    hub = "owner/name" if name == "model" else "hf://datasets/owner/name"
    raise InvalidJob(f"kwargs.{name}: {given!r} was not found. Give a path, {hub} on Hugging Face, or s3://BUCKET/KEY.")


def _check_files(field: str, path: Path) -> None:
    if field.endswith(".model"):
        if not (path / "config.json").is_file():
            raise InvalidJob(f"{field}: {path} has no config.json. Give a folder that save_pretrained wrote.")
        return
    try:
        data_files(path)
    except ValueError as error:
        raise InvalidJob(f"{field}: {error}") from None
