"""A job's events as Prefect events, named `prefect-trainer.job.VERB`."""

from __future__ import annotations

import time

from prefect.events import emit_event

from prefect_trainer.lifecycle.retrying import describe
from prefect_trainer.reporting.figures import shortened
from prefect_trainer.spec.result import Event, JobHandle
from prefect_trainer.state.records import now

CHECKPOINTS_AT_ONCE = 20
CHECKPOINTS_A_SECOND = 0.2


class Announcer:
    """Emits a job's events to Prefect, with a rate limit on checkpoints.

    `emit_event` only queues. Of a flood of checkpoints, the newest is announced as the allowance comes back.
    """

    def __init__(self, job: JobHandle, run_id: str | None = None) -> None:
        """Relate the events to the flow run `run_id`, if given. That is for a process that is in no run."""
        run = {"prefect.resource.id": f"prefect.flow-run.{run_id}", "prefect.resource.role": "flow-run"}
        self._job, self._related = job, [run] if run_id else None
        self._held: Event | None = None
        self._allowance, self._filled_at = float(CHECKPOINTS_AT_ONCE), time.monotonic()

    def announce(self, event: Event) -> None:
        if event.verb == "checkpointed":
            self._held = event
            self.release()
        else:
            self.release(anyway=True)
            self._emit(event)

    def release(self, *, anyway: bool = False) -> None:
        now = time.monotonic()
        self._allowance = min(CHECKPOINTS_AT_ONCE, self._allowance + (now - self._filled_at) * CHECKPOINTS_A_SECOND)
        self._filled_at = now
        if self._held and (anyway or self._allowance >= 1):
            self._allowance -= 1
            self._emit(self._held)
            self._held = None

    def _emit(self, event: Event) -> None:
        job = self._job
        emit_event(
            event=f"prefect-trainer.job.{event.verb}",
            resource={
                "prefect.resource.id": f"prefect-trainer.job.{job.id}",
                "prefect.resource.name": shortened(job.name, 200),
            },
            related=self._related,
            occurred=event.time,
            payload=event.details
            | {"id": job.id, "attempt": event.attempt, "output": job.output, "message": shortened(event.message, 2000)},
        )


def announce_failure(job: JobHandle, error: Exception) -> None:
    """Emit `failed` for a job that could not be launched, and so has no attempt to tell of it."""
    message = f"Job {job.name} could not be launched: {describe(error)}"
    Announcer(job).announce(Event(time=now(), verb="failed", attempt=0, message=message, details={"kind": "setup"}))
