"""The names that runs get in the UI. Finding one never fails: bad input is refused by the task itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from prefect_trainer.local.debug import log_ignored
from prefect_trainer.planning.planner import job_name
from prefect_trainer.reporting.figures import shortened
from prefect_trainer.spec.errors import TrainerError
from prefect_trainer.spec.job import as_job
from prefect_trainer.spec.result import JobHandle, JobResult
from prefect_trainer.state import records


def name_of(job: Any) -> str:
    try:
        name = job.name if isinstance(job, JobHandle | JobResult) else job_name(as_job(job))
    except TrainerError:
        log_ignored()
        return "invalid job"
    return shortened("".join(filter(str.isprintable, name)), 60)


def task_name(template: str) -> Callable[..., str]:
    """Make a `task_run_name` function. `template` may hold {job}, and {attempt}: the live one, or else the next."""

    def name(parameters: dict[str, Any]) -> str:
        job, attempt = next(iter(parameters.values())), 1
        if "{attempt}" in template and isinstance(job, JobHandle) and (record := records.find(job.id)):
            is_next = template.startswith("launch") and not (record.ended or record.live_attempt)
            attempt = max(1, len(record.attempts) + is_next)
        return template.format(job=name_of(job), attempt=attempt)

    return name
