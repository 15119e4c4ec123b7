"""The artifacts that a finished job leaves on its flow run."""

from __future__ import annotations

from prefect.artifacts import create_markdown_artifact

from prefect_trainer.lifecycle.identity import slug
from prefect_trainer.spec.result import JobResult


def record(result: JobResult) -> None:
    create_markdown_artifact(f"# {result.id}: {result.status}", key=f"{slug(result.name)}-summary", _sync=True)  # type: ignore[call-arg]
