"""`min_nodes`: going on with fewer nodes when no more machines are healthy, and growing back at a checkpoint."""

from __future__ import annotations

import time

from prefect_trainer.engines.base import Variables
from prefect_trainer.engines.capabilities import Machines
from prefect_trainer.lifecycle.session import Session, new_launch
from prefect_trainer.local.debug import ignoring
from prefect_trainer.spec.errors import EngineError

LOOK_EVERY = 10


def size_for_now(session: Session) -> int:
    """Choose how many nodes the next attempt gets.

    If not even `min_nodes` fit, the job asks for that many, and waits for them as any other would.
    """
    record, job = session.record, session.record.plan.job
    launch = new_launch(record, session.engine, len(record.attempts) + 1, Variables())
    capacity = session.engine.capacity(launch) if isinstance(session.engine, Machines) else None
    return job.nodes if capacity is None else max(min(capacity, job.nodes), job.min_nodes or job.nodes)


def resize(session: Session) -> None:
    """Fit a job with `min_nodes` to the healthy machines. Call it between two attempts."""
    record, job = session.record, session.record.plan.job
    if job.min_nodes and (count := size_for_now(session)) != record.plan.groups[0].nodes:
        record.plan = record.plan.with_nodes(count)
        record.watch.set_nodes(record.plan.node_names())
        if count < job.nodes:
            session.warn_once(
                f"The job goes on with {count} of its {job.nodes} nodes, as no more machines are healthy."
            )


class Growth:
    def __init__(self, session: Session) -> None:
        self._session, self._saved_at, self._look_at = session, session.record.watch.saved_at, 0.0

    def must_stop(self) -> bool:
        """Whether to stop the attempt: on request, or right after a checkpoint if more nodes would fit."""
        record, watch = self._session.record, self._session.record.watch
        has_saved, self._saved_at = watch.saved_at != self._saved_at, watch.saved_at
        nodes = record.plan.groups[0].nodes
        if (
            has_saved
            and record.plan.job.min_nodes
            and nodes < record.plan.job.nodes
            and time.monotonic() > self._look_at
        ):
            self._look_at = time.monotonic() + LOOK_EVERY
            with ignoring(EngineError):
                watch.is_growing = watch.is_growing or size_for_now(self._session) > nodes
        return self._session.stop_requested() or watch.is_growing
