"""The task that brings a job's files to the flow's machine."""

from __future__ import annotations

import os
from pathlib import Path

from prefect import task
from prefect.logging import get_run_logger

from prefect_trainer import resolve
from prefect_trainer.lifecycle import outputs
from prefect_trainer.lifecycle.inspect import finding
from prefect_trainer.lifecycle.session import Context
from prefect_trainer.spec.result import JobResult
from prefect_trainer.supervision.observer import Observer
from prefect_trainer.tasks.steps import OPTIONS, Backend


@task(task_run_name="download from {result.name}", **OPTIONS)
def download_output(
    result: JobResult, to: str | os.PathLike[str], pattern: str = "**", backend: Backend = None
) -> list[Path]:
    """Copy the files of a job's output that match `pattern` into the folder `to`, and give their paths.

    `backend` is needed only for a job that was launched elsewhere.
    """
    context = Context(resolve.backend(backend), Observer(get_run_logger()), resolve.secrets)
    return outputs.download(finding.find(result.id, context), to, pattern, context)
