"""The steps that start things: the network, and the next attempt's nodes."""

from __future__ import annotations

import logging
import random
import time
from datetime import datetime

from prefect_trainer.engines.base import Launch
from prefect_trainer.lifecycle.attempts import close_attempt
from prefect_trainer.lifecycle.record import now
from prefect_trainer.lifecycle.session import Context, Session, new_launch, session
from prefect_trainer.local import owners
from prefect_trainer.spec.errors import EngineError, EngineUnavailable, SetupError
from prefect_trainer.spec.result import Attempt, Failure, NodeResult
from prefect_trainer.spec.units import seconds
from prefect_trainer.supervision.state import NodeProgress, WatchState


class _Stopped(Exception):
    pass


class _PastDeadline(Exception):
    pass


class _Progress:
    """Keeps the launch within its time limits, and secrets out of what it says."""

    def __init__(self, held: Session, launch: Launch) -> None:
        self.mask = launch.masker()
        self._held, self._last = held, ""
        self._start_by = time.time() + seconds(launch.plan.job.start_timeout)

    def note(self, text: str) -> None:
        if text != self._last:
            self._last = text
            self._held.observer.note(logging.INFO, self.mask(text))

    def warn(self, text: str) -> None:
        self._held.observer.note(logging.WARNING, self.mask(text))

    def check(self) -> None:
        record = self._held.record
        if self._held.stop_requested():
            raise _Stopped
        if record.watch.deadline and time.time() > record.watch.deadline:
            raise _PastDeadline
        if time.time() > self._start_by:
            limit = record.plan.job.start_timeout
            raise SetupError(f"the nodes did not start within start_timeout ({limit}). Last: {self.mask(self._last)}")

    def rest(self, delay: float, *, since: float, counts: bool) -> None:
        """Time in a queue counts toward no limit; time before a retry counts toward the deadline alone."""
        time.sleep(delay)
        passed, watch = time.time() - since, self._held.record.watch
        self._start_by += passed
        if watch.deadline and not counts:
            watch.deadline += passed
        self._held.observer.tick()
        self.check()


def create_network(job_id: str, context: Context) -> None:
    with session(job_id, context) as held:
        record = held.record
        if not record.ended:
            try:
                held.persistently(lambda: held.engine.create_network(record.plan, record.labels()))
            except (SetupError, EngineError) as error:
                if not record.live_attempt:
                    _open_attempt(held, now(), {})
                    close_attempt(held, Failure(kind="setup", message=str(error)))


def launch_nodes(job_id: str, context: Context) -> None:
    """Start the next attempt, unless one is live. A launch that fails is an attempt that failed."""
    with session(job_id, context) as held:
        record = held.record
        if record.ended or (record.live_attempt and record.launched):
            return
        if half := record.live_attempt:
            half.ended_at, half.failure = now(), Failure(kind="interrupted", message="its launch was cut short")
        launch = new_launch(record, context.secrets(record.plan.job.secrets))
        progress, began = _Progress(held, launch), now()
        try:
            _launch(held, launch, progress)
            return
        except _Stopped:
            failure, passing = None, False
        except _PastDeadline:
            message = f"the job passed its timeout of {record.plan.job.timeout}"
            failure, passing = Failure(kind="timeout", message=message), False
        except (SetupError, EngineError) as error:
            passing = isinstance(error, EngineUnavailable) or getattr(error, "passing", False)
            failure = Failure(kind="setup", message=progress.mask(str(error)))
        if record.live_attempt:
            held.persistently(lambda: held.engine.remove_nodes(job_id))
        elif failure:
            _open_attempt(held, began, {})
        close_attempt(held, failure, passing=passing, stopped=failure is None)


def _launch(held: Session, launch: Launch, progress: _Progress) -> None:
    record, job = held.record, held.record.plan.job
    record.owner = owners.identify()
    if job.timeout and not record.watch.deadline:
        record.watch.deadline = time.time() + seconds(job.timeout)
    if record.attempts:
        held.persistently(lambda: held.engine.remove_nodes(record.id))
    progress.check()
    while record.retry_at and (left := record.retry_at - time.time()) > 0:
        progress.rest(min(left, 0.2), since=time.time(), counts=True)
    began = now()
    if record.attempts:  # it may have gone with the engine's restart, or with someone's `prune`
        held.persistently(lambda: held.engine.create_network(record.plan, launch.labels))
    held.persistently(lambda: held.engine.provision(launch, progress))
    _wait_for_gpus(held, launch, progress)
    progress.check()
    record.images = launch.images
    _open_attempt(held, began, launch.gpus)
    held.commit()
    launch.time_left = record.watch.deadline and record.watch.deadline - time.time()
    try:
        held.engine.start(launch, progress)
    except BaseException:
        record.save()  # the engine's memo says what there is to collect
        raise
    record.launched = True
    held.commit()


def _wait_for_gpus(held: Session, launch: Launch, progress: _Progress) -> None:
    last, since = None, time.time()
    while reason := held.persistently(lambda: held.engine.claim_gpus(launch, progress)):
        if last is None:
            held.record.status, held.record.retry_at = "queued", None
            held.record.save()
            held.announce("queued", reason)
        elif reason != last:
            progress.note(reason)
        progress.rest(0.3 + random.SystemRandom().random() / 2, since=since, counts=False)
        last, since = reason, time.time()


def _open_attempt(held: Session, began: datetime, gpus: dict[str, list[str]]) -> None:
    record, before = held.record, held.record.watch
    nodes = [
        NodeResult(name=name, role=group.role, gpus=gpus.get(name, []))
        for group in record.plan.groups
        for name in group.node_names()
    ]
    record.attempts.append(Attempt(number=len(record.attempts) + 1, started_at=began, nodes=nodes))
    record.status, record.launched, record.retry_at = "running", False, None
    record.watch = WatchState(
        nodes={node.name: NodeProgress() for node in nodes},
        deadline=before.deadline,
        checkpoint=before.checkpoint,
        metrics=before.metrics,
        metrics_size=before.metrics_size,
    )
