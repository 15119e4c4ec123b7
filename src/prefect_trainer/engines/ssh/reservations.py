"""GPU claims across hosts. Each host has locks and a queue, which all its users and launching machines share.

A job looks at all hosts, and then takes its GPUs in one order for all. If another was quicker, it lets go of all.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from prefect_trainer._remote.host.gpu_reservations import GpuReservations
from prefect_trainer._remote.host.jobs import Jobs
from prefect_trainer.engines.base import Waiting
from prefect_trainer.engines.common import gpus
from prefect_trainer.engines.common.gpus import Ticket
from prefect_trainer.engines.ssh.placement import Offer, Placements
from prefect_trainer.local.debug import ignoring
from prefect_trainer.local.waiting import in_parallel
from prefect_trainer.planning.plan import Plan
from prefect_trainer.transports.hosts import Host

_TICKET = TypeAdapter(tuple[Ticket, str])


@dataclass(frozen=True)
class _Answer:
    present: list[str]
    load: int
    holders: dict[str, str]
    ours: list[str]
    tickets: list[Ticket]


class GpuSnapshot:
    def __init__(self, plan: Plan, hosts: list[Host]) -> None:
        self._plan, self._answers = (
            plan,
            dict(zip(hosts, in_parallel(lambda host: _ask(host, plan), hosts), strict=True)),
        )
        waiting = [ticket for answer in self._answers.values() for ticket in answer.tickets]
        usable = [gpu for answer in self._answers.values() for gpu in _could_use(plan, answer.present)]
        new = Ticket(max((each.number for each in waiting), default=0) + 1, plan.id, usable)
        self._ticket = min((each for each in waiting if each.job == plan.id), default=new)._replace(gpus=usable)
        earlier = (each for each in waiting if each[:2] < self._ticket[:2] and set(usable).intersection(each.gpus))
        self._earlier = list({each.job: each for each in sorted(earlier)}.values())

    @property
    def offers(self) -> list[Offer]:
        """What the job holds from an earlier attempt stays its own, and comes first."""
        offers = []
        for host, answer in self._answers.items():
            free = [gpu for gpu in answer.present if gpu not in answer.holders and gpu not in answer.ours]
            usable = [gpu for gpu in answer.present if gpu in answer.ours] + gpus.unreserved(free, self._earlier)
            offers.append(Offer(host.name, answer.present, usable, answer.load, bool(answer.ours)))
        return offers

    @property
    def offers_if_idle(self) -> list[Offer]:
        return [replace(offer, usable=offer.present) for offer in self.offers]

    def take(self, placements: Placements) -> bool:
        for host in sorted(self._answers, key=lambda host: self._answers[host].present):
            wanted = [gpu for placed in placements.values() if placed.host == host.name for gpu in placed.gpus]
            if (wanted or self._answers[host].ours) and not host.call(
                GpuReservations.take, job=self._plan.id, gpus=wanted
            ):
                return False
        for host in (host for host, answer in self._answers.items() if answer.tickets):
            host.call(GpuReservations.queue, job=self._plan.id, ticket=None)
        return True

    def queue(self, let_go: bool = True) -> Waiting:
        """Keep the job's place on every host."""
        for host, answer in self._answers.items():
            host.jobs.add(self._plan.id)
            if let_go:
                host.call(GpuReservations.take, job=self._plan.id, gpus=[])
            if self._ticket not in answer.tickets:
                host.call(GpuReservations.queue, job=self._plan.id, ticket=self._ticket)
        reasons = [
            line for host, each in self._answers.items() for line in gpus.held_by(each.holders, each.present, host.name)
        ]
        return gpus.waiting_because(reasons, self._earlier)


def present_on(host: Host) -> list[str]:
    """nvidia-smi can take seconds, so it is asked once for a connection."""
    cache = host.connection().cache
    if not cache.get("gpus"):
        cache["gpus"] = host.call(GpuReservations.present)
    return list(cache["gpus"])


def _ask(host: Host, plan: Plan) -> _Answer:
    load = len(host.call(Jobs.running))
    if not gpus.wants_gpus(plan):
        return _Answer([], load, {}, [], [])
    present, tickets = present_on(host), []
    found = host.call(GpuReservations.survey, job=plan.id, gpus=present)
    for text in found["tickets"]:
        with ignoring(ValueError):
            tickets.append(_TICKET.validate_json(text)[0])
    return _Answer(present, load, found["holders"], found["ours"], tickets)


def _could_use(plan: Plan, present: list[str]) -> list[str]:
    asked = [group.resources.gpus for group in plan.groups if group.resources.gpus]
    return [
        gpu
        for index, gpu in enumerate(present)
        if any(not isinstance(each, list) or gpu in each or str(index) in each for each in asked)
    ]
