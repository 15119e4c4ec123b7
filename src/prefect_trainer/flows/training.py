"""The `train` flow."""

from contextlib import suppress
from functools import partial
from typing import cast

import httpx
from prefect.runtime import flow_run
from prefect.states import Cancelled

from prefect_trainer import resolve, tasks
from prefect_trainer.flows.installed import installed_flow
from prefect_trainer.flows.parameters import BackendParameter, CatalogParameter, JobParameter
from prefect_trainer.lifecycle.loop import Steps, run_attempts
from prefect_trainer.reporting import artifacts
from prefect_trainer.spec.errors import JobFailed, TrainerError
from prefect_trainer.spec.job import as_job
from prefect_trainer.spec.result import JobResult
from prefect_trainer.storage import records
from prefect_trainer.tasks.names import name_of

LAST_WORDS = 3  # seconds, of the few that a cancelled run has left after its clean-up


def _run_name() -> str:
    """The name that the run had is kept, as someone may have chosen it."""
    job, given = name_of(flow_run.parameters["job"]), flow_run.name or ""
    return given if given.startswith(f"{job} · ") or given == job else f"{job} · {given}"


@installed_flow(name="train", flow_run_name=_run_name)
def train(job: JobParameter, backend: BackendParameter = None, catalog: CatalogParameter = None) -> JobResult:
    """Run a training job to its end, with its retries, and clean up. Raises `JobFailed` unless it succeeds.

    Args:
        job: What to run: a script, a function, a module or a command. Paths start from the worker's folder.
        backend: Where to run it: a name such as process, docker or kubernetes, or a saved block. By default
            container if the job has an image or mounts, else process.
        catalog: More runtimes than the built-in ones.
    """
    where = resolve.backend(backend)
    handle = tasks.prepare_job(as_job(job), where, resolve.catalog(catalog))
    steps = Steps(
        create_network=partial(tasks.create_network, handle, where),
        launch_nodes=partial(tasks.launch_nodes, handle, where),
        wait_for_job=partial(tasks.wait_for_job, handle, where),
        clean_up=partial(tasks.clean_up, handle, where),
    )
    try:
        result = run_attempts(handle.id, steps)
    except BaseException:
        with suppress(httpx.HTTPError, OSError, ValueError, artifacts.TooSlow, TrainerError):
            artifacts.record(records.load(handle.id).result(), LAST_WORDS)
        raise
    tasks.record_artifacts(result)
    if result.status == "cancelled":
        return cast(JobResult, Cancelled(message=f"Job {result.id} was stopped.", data=JobFailed(result)))
    if result.status != "succeeded":
        raise JobFailed(result)
    return result
