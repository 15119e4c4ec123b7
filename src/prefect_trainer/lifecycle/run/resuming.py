"""Finding the job that `resume: JOB_ID` names, and copying its checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prefect_trainer.lifecycle import outputs
from prefect_trainer.lifecycle.inspect import finding, unwatched
from prefect_trainer.lifecycle.inspect.colleagues import ForeignJob
from prefect_trainer.lifecycle.session import Context
from prefect_trainer.outputs import seeding
from prefect_trainer.spec.errors import InvalidJob, JobNotFound
from prefect_trainer.state.records import Record


def source_of(record: Record, context: Context) -> Record | ForeignJob | None:
    """Find the job to resume from.

    Return None if there is none, or once the job has checkpoints of its own to go on from.
    """
    given = record.plan.job.resume
    if not isinstance(given, str) or record.attempts:
        return None
    try:
        job = finding.find(given, context)
    except JobNotFound as error:
        raise InvalidJob(f"resume: {error}") from None
    return unwatched.current(job, context) if isinstance(job, Record) else job


@contextmanager
def checkpoint_to_copy(record: Record, context: Context) -> Iterator[Callable[[], None]]:
    """Choose the checkpoint to resume from, and yield a function that copies it.

    It is chosen first, so that a refusal leaves nothing. Call the function once the output is the job's.
    """
    if not (job := source_of(record, context)) or (theirs := job.result()).output == record.place.output:
        yield lambda: None
        return
    reaching = f"resume: the checkpoint of job {job.id} could not be copied"
    with outputs.opener(context) as opened:
        with outputs.reaching(reaching):
            source = outputs.open_output(job, context, opened)
            chosen = seeding.choose(source, theirs, record)

        def copy() -> None:
            context.observer.note(logging.INFO, f"Copying {chosen[-1].own or chosen[-1].name} from {source.address}")
            with outputs.reaching(reaching):
                seeding.copy(chosen, source, outputs.open_output(record, context, opened), record.id)

        yield copy
