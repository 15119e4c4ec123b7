"""The `train` flow."""

from functools import partial
from typing import cast

from prefect import flow
from prefect.states import Cancelled

from prefect_trainer import resolve, tasks
from prefect_trainer.blocks import RuntimeCatalog
from prefect_trainer.client import JobLike
from prefect_trainer.lifecycle import record as records
from prefect_trainer.lifecycle.loop import Steps, run_attempts
from prefect_trainer.spec.errors import JobFailed
from prefect_trainer.spec.job import as_job
from prefect_trainer.spec.result import JobResult
from prefect_trainer.tasks.steps import Backend


# Parameters are checked by us, so that bad input raises InvalidJob with its file, field and cause.
@flow(name="train", validate_parameters=False)
def train(job: JobLike, backend: Backend = None, catalog: RuntimeCatalog | str | None = None) -> JobResult:
    """Run a training job to its end, with its retries, and clean up. Raises `JobFailed` unless it succeeds."""
    where = resolve.backend(backend)
    handle = tasks.prepare_job(as_job(job), where, resolve.catalog(catalog))
    steps = Steps(
        create_network=partial(tasks.create_network, handle, where),
        launch_nodes=partial(tasks.launch_nodes, handle, where),
        wait_for_job=partial(tasks.wait_for_job, handle, where),
        clean_up=partial(tasks.clean_up, handle, where),
    )
    run_attempts(handle.id, steps)
    result = records.load(handle.id).result()
    tasks.record_artifacts(result)
    if result.status == "cancelled":
        return cast(JobResult, Cancelled(message=f"Job {result.id} was stopped.", data=JobFailed(result)))
    if result.status != "succeeded":
        raise JobFailed(result)
    return result
