"""Our errors say all that a user needs, so Prefect's traceback of its own engine is kept out of the run's log."""

from __future__ import annotations

import logging

from prefect_trainer.spec.errors import JobFailed, TrainerError


def keep_quiet() -> None:
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_without_traceback)


def _without_traceback(record: logging.LogRecord) -> bool:
    """Only Prefect's own records are touched. The error is left to the last of them, the run's final state."""
    if record.module not in ("flow_engine", "task_engine"):
        return True
    if isinstance(record.msg, str) and record.msg.startswith("Finished in state") and "JobFailed: Job " in record.msg:
        record.msg = record.msg.partition(" (")[0].partition(". Output: ")[0] + "')"  # the cause was logged above
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, TrainerError) and not isinstance(error, JobFailed) and record.module == "flow_engine":
        record.msg, record.args, record.exc_info = "%s", (str(error),), None
        return True
    return not isinstance(error, TrainerError)
