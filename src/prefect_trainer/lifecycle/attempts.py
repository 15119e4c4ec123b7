"""Waiting for an attempt, and writing down how it ended."""

from __future__ import annotations

import logging
import time

from prefect_trainer.lifecycle.record import Record, now
from prefect_trainer.lifecycle.session import Context, Session, session
from prefect_trainer.spec.result import Failure, JobResult
from prefect_trainer.spec.units import format_duration
from prefect_trainer.supervision.diagnosis import diagnose
from prefect_trainer.supervision.journal import Journal
from prefect_trainer.supervision.monitor import Monitor
from prefect_trainer.supervision.retries import next_retry


def wait_for_job(job_id: str, context: Context) -> JobResult:
    """The result of one attempt. A failure that will be retried has `retry_in`."""
    with session(job_id, context) as held:
        record = held.record
        if record.live_attempt and record.launched:
            watch(held)
        if record.ended:
            collect(held)
        result = record.result()
        return result.model_copy(update={"status": "failed"}) if record.retry_at else result


def watch(held: Session, patience: float | None = None) -> bool:
    """Follow the live attempt to its end and close it. False if it is still live after `patience` seconds."""
    record = held.record
    plan, state, number = record.plan, record.watch, len(record.attempts)
    journal = Journal(plan.folder, number, state, held.observer, held.announce, held.mask)
    monitor = Monitor(held.engine, plan, number, state, journal, held.observer, record.save, held.stop_requested)
    if not monitor.run(patience):
        return False
    failure = diagnose(plan, state)
    if failure is None:
        record.values = _values(record)
    # A job that had failed by itself before it was asked to stop has failed.
    stopped = failure is not None and failure.kind == "interrupted" and held.stop_requested()
    passing = any(node.end and node.end.said and node.end.said["passing"] for node in state.nodes.values())
    close_attempt(held, None if stopped else failure, passing=passing, stopped=stopped)
    return True


def close_attempt(held: Session, failure: Failure | None, *, passing: bool = False, stopped: bool = False) -> None:
    record, job = held.record, held.record.plan.job
    if attempt := record.live_attempt:
        attempt.ended_at, attempt.failure = now(), failure
        attempt.resumed_from = record.checkpoint_path(record.watch.resumed_from)
        for node in attempt.nodes:
            if end := record.watch.nodes[node.name].end:
                node.outcome, node.exit_code = end.outcome, end.said["exit_code"] if end.said else end.exit_code
    retry = failure and not held.stop_requested() and next_retry(job, failure, passing, record.spent)
    record.retry_at, record.watch.queued = None, False
    if retry:
        budget, delay = retry
        record.spent[budget] = record.spent.get(budget, 0) + 1
        record.retry_at = time.time() + delay
    else:
        record.status = "cancelled" if stopped else "failed" if failure else "succeeded"
    held.commit()
    if failure and failure.kind == "stalled":
        held.announce("stalled", f"Attempt {len(record.attempts)} stalled: {failure.message}")
    if failure and retry:
        message = (
            f"Attempt {len(record.attempts)} failed ({failure.kind}), and is retried in {format_duration(retry[1])}"
        )
        held.announce("retried", f"{message}: {failure.describe()}", {"kind": failure.kind, "retry_in": retry[1]})
    else:
        announce_end(held)


def announce_end(held: Session) -> None:
    record, failure = held.record, held.record.result().failure
    if failure:
        held.announce(
            "failed", f"Job {record.id} failed ({failure.kind}): {failure.describe()}", {"kind": failure.kind}
        )
    else:
        held.announce(record.status, f"Job {record.id} {'was ' * (record.status == 'cancelled')}{record.status}")


def collect(held: Session) -> None:
    """Bring an ended job's files home, once."""
    record = held.record
    if record.memo and not record.memo.get("collected"):
        for warning in held.persistently(lambda: held.engine.collect(record.plan, record.memo)):
            held.observer.note(logging.WARNING, warning)
        record.memo["collected"] = True
        record.save()


def _values(record: Record) -> list[object]:
    values: list[object] = []
    for group in record.plan.groups:
        for name in group.node_names() if not group.service else ():
            end = record.watch.nodes[name].end
            values += end.said["values"] if end and end.said else []
    for node in record.watch.nodes.values():  # once in the record is enough
        if node.end and node.end.said:
            node.end.said["values"] = []
    return values
