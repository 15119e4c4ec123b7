"""The queue for an engine's GPUs. A ticket is a container that is never started."""

from __future__ import annotations

import time

from prefect_trainer.engines.common.gpus import Ticket
from prefect_trainer.engines.container.transport.api import Api
from prefect_trainer.engines.container.transport.helpers import LEASE, SINCE, helper_spec, owner_lives
from prefect_trainer.engines.container.transport.specs import Container
from prefect_trainer.local import owners
from prefect_trainer.spec.labels import Label

NUMBER = "prefect-trainer.ticket"


class Tickets:
    def __init__(self, api: Api, job: str, containers: list[Container]) -> None:
        self._api, self._ours = api, []
        self.waiting: list[Ticket] = []
        for item in (item for item in containers if NUMBER in item.labels):
            if not owner_lives(item):
                api.remove(item.id)
                continue
            if item.labels[Label.JOB] == job:
                self._ours.append(item)
            if not owners.is_suspended(item.labels[Label.OWNER]):  # it would hold up all others
                gpus = item.labels[Label.GPUS].split(",")
                self.waiting.append(Ticket(int(item.labels[NUMBER]), item.labels[Label.JOB], gpus))

    def keep(self, ticket: Ticket, image: str, labels: dict[str, str]) -> None:
        """Keep the job's ticket in the queue.

        It is renewed, since clients on other machines can judge it only by its age.
        """
        if not any(time.time() - int(item.labels[SINCE]) < LEASE / 3 for item in self._ours):
            spec = helper_spec(image, ["true"], labels)
            spec.labels |= {Label.PART: "ticket", NUMBER: str(ticket.number), Label.GPUS: ",".join(ticket.gpus)}
            self._api.create(spec)
            self.give_back()

    def give_back(self) -> None:
        while self._ours:
            self._api.remove(self._ours.pop().id)
