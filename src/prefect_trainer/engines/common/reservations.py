"""Reserving GPUs on machines that have a host runtime. Each has locks and a queue, which all its users share.

A job looks at all machines, and then takes its GPUs in a fixed order. If another was quicker, it releases them all.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from pydantic import TypeAdapter

from prefect_trainer._remote.host.gpu_reservations import GpuReservations
from prefect_trainer.engines.base import Waiting
from prefect_trainer.engines.common import gpus
from prefect_trainer.engines.common.gpus import Ticket
from prefect_trainer.engines.common.placement import Offer, Placements
from prefect_trainer.local import owners
from prefect_trainer.local.debug import ignoring
from prefect_trainer.local.waiting import in_parallel
from prefect_trainer.planning.plan import Plan

P = ParamSpec("P")
T = TypeVar("T")

_TICKET = TypeAdapter(tuple[Ticket, str])  # with the process that waits


class Machine(Protocol):
    name: str

    def call(self, method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...


@dataclass(frozen=True)
class _Answer:
    present: list[str]
    holders: dict[str, str]
    ours: list[str]
    tickets: list[Ticket]


class GpuSnapshot:
    """A snapshot of who holds and waits for the GPUs that are `present` on each machine."""

    def __init__(self, plan: Plan, present: Mapping[Machine, list[str]]) -> None:
        answers = in_parallel(lambda machine: _ask(machine, plan, present[machine]), present)
        self._job, self._answers = plan.id, dict(zip(present, answers, strict=True))
        waiting = [ticket for answer in answers for ticket in answer.tickets]
        self._ticket, self._earlier = gpus.place_in_queue(plan, list(present.values()), waiting)

    @property
    def offers(self) -> list[Offer]:
        """The GPUs that the job may take on each machine.

        What it holds from an earlier attempt stays its own, and comes first.
        """
        offers = []
        for machine, answer in self._answers.items():
            free = [gpu for gpu in answer.present if gpu not in answer.holders and gpu not in answer.ours]
            usable = [gpu for gpu in answer.present if gpu in answer.ours] + gpus.unreserved(free, self._earlier)
            offers.append(Offer(machine.name, answer.present, usable, bool(answer.ours)))
        return offers

    @property
    def offers_if_idle(self) -> list[Offer]:
        return [replace(offer, usable=offer.present) for offer in self.offers]

    def take(self, placements: Placements) -> bool:
        """Reserve the GPUs. False if another job was quicker."""
        for machine, answer in sorted(self._answers.items(), key=lambda each: each[1].present):
            wanted = [gpu for placed in placements.values() if placed.host == machine.name for gpu in placed.gpus]
            if (wanted or answer.ours) and not machine.call(GpuReservations.take, self._job, wanted):
                return False
        for machine in self._answers:
            machine.call(GpuReservations.queue, self._job, None)
        return True

    def queue(self, let_go: bool = True) -> Waiting:
        """Keep the job's place in the queue of every machine. With `let_go`, release the GPUs that it holds."""
        reasons = []
        for machine, answer in self._answers.items():
            if let_go:
                machine.call(GpuReservations.take, self._job, [])
            if self._ticket not in answer.tickets:
                machine.call(GpuReservations.queue, self._job, (self._ticket, owners.identify()))
            reasons += gpus.held_by(answer.holders, answer.present, machine.name)
        return gpus.waiting_because(reasons, self._earlier)


def _ask(machine: Machine, plan: Plan, present: list[str]) -> _Answer:
    if not present:
        return _Answer([], {}, [], [])
    found, tickets = machine.call(GpuReservations.snapshot, plan.id, present), []
    for text in found["tickets"]:
        with ignoring(ValueError):
            ticket, owner = _TICKET.validate_json(text)
            if not owners.is_suspended(owner):  # it would hold up all others
                tickets.append(ticket)
    return _Answer(present, found["holders"], found["ours"], tickets)
