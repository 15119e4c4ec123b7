"""The last step: stop what still runs, bring its files home, and remove it."""

from __future__ import annotations

import logging
from contextlib import suppress

from prefect_trainer import engines
from prefect_trainer.lifecycle import background
from prefect_trainer.lifecycle import record as records
from prefect_trainer.lifecycle.attempts import announce_end, close_attempt, collect, watch
from prefect_trainer.lifecycle.session import Context, Session, session
from prefect_trainer.local.home import home
from prefect_trainer.spec.errors import EngineError


def clean_up(job_id: str, context: Context, patience: float | None = None) -> None:
    """A job that needs more than `patience` seconds of its grace period is finished by a background process."""
    with session(job_id, context) as held:
        if held.record.cleaned:
            return
        marker = home("unfinished") / job_id
        marker.touch()
        try:
            stopped = _stop(held, patience)
        except KeyboardInterrupt:
            held.observer.note(logging.WARNING, "Interrupted again: the nodes are killed")
            held.record = records.load(job_id)
            held.engine.kill(job_id)
            _stop(held, None)
            _remove(held)
            raise
        except BaseException:
            background.hand_over(held.record)
            raise
        if stopped:
            _remove(held)
        else:
            held.observer.note(logging.WARNING, f"Job {job_id} is still saving. It is removed when it has finished.")
            background.hand_over(held.record)


def finish_abandoned(context: Context) -> None:
    """Remove the jobs whose clean-up was cut short and whose nodes have exited since."""
    for marker in home("unfinished").iterdir():
        record = records.find(marker.name)
        if record is None or record.cleaned:
            marker.unlink(missing_ok=True)
        elif not record.is_watched():
            with suppress(EngineError, OSError):  # that job's troubles must not hold up this one
                if all(node.phase == "exited" for node in engines.connect(record.settings()).nodes(record.id).values()):
                    clean_up(record.id, Context(context.backend))


def _stop(held: Session, patience: float | None) -> bool:
    record = held.record
    if record.ended:
        return True
    gave_up_retrying = record.retry_at and not record.stop_file.exists()
    record.stop_file.touch()
    if record.live_attempt and record.launched:
        held.observer.note(logging.INFO, f"Stopping job {record.id}. It has {record.plan.job.grace_period} to save.")
        return watch(held, patience)
    if gave_up_retrying:
        record.status, record.retry_at = "failed", None
        held.commit()
        announce_end(held)
    else:
        held.engine.remove_nodes(record.id)
        close_attempt(held, None, stopped=True)
    return True


def _remove(held: Session) -> None:
    record, keep = held.record, held.record.plan.job.keep_nodes
    keep_nodes = record.launched and (keep == "always" or (keep == "on_failure" and record.status == "failed"))
    try:
        collect(held)
    except (EngineError, OSError):
        held.observer.note(logging.ERROR, f"The files of job {record.id} are left on the engine; `prune` tries again.")
        held.engine.remove(record.id, keep_output=True)
        raise
    held.persistently(lambda: held.engine.remove(record.id, keep_nodes=keep_nodes))
    if keep_nodes:
        held.observer.note(logging.INFO, f"The nodes are kept. Remove them with `prefect-trainer delete {record.id}`.")
    record.cleaned, record.kept, record.memo = True, keep_nodes, {}
    record.save()
    (home("unfinished") / record.id).unlink(missing_ok=True)
