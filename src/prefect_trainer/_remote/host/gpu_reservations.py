"""Reservations of a machine's GPUs. This process holds a job's locks across attempts, and its nodes inherit them."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

from prefect_trainer._remote.common import gpu_locks, gpu_use, machine
from prefect_trainer._remote.common.gpu_locks import FOLDER


class GpuReservations:
    def __init__(self) -> None:
        self._held: dict[str, dict[str, int]] = {}
        self._tickets = gpu_locks.Tickets()

    def present(self) -> list[str]:
        return machine.allowed_gpus()

    def snapshot(self, job: str, gpus: list[str]) -> dict[str, Any]:
        """Return who else holds which of these GPUs, which GPUs the job holds, and the queue's tickets."""
        holders = {}
        with gpu_locks.turn(FOLDER):
            ours = list(self._held.get(job, ()))
            for gpu in set(gpus) - set(ours):
                if isinstance(found := gpu_locks.try_lock(FOLDER, gpu), str):
                    holders[gpu] = found
                else:
                    os.close(found)
            tickets = [content.decode(errors="replace") for content in gpu_locks.tickets(FOLDER)]
        if free := set(gpus) - set(ours) - holders.keys():
            holders |= {gpu: holder for gpu, holder in gpu_use.holders().items() if gpu in free}
        return {"holders": holders, "ours": ours, "tickets": tickets}

    def take(self, job: str, gpus: list[str]) -> bool:
        """Reserve these GPUs for a job, and release its others. Return False if another job was quicker."""
        with gpu_locks.turn(FOLDER):
            held = self._held.setdefault(job, {})
            for gpu in set(held) - set(gpus):
                os.close(held.pop(gpu))
            for gpu in (gpu for gpu in gpus if gpu not in held):
                if isinstance(found := gpu_locks.try_lock(FOLDER, gpu), str):
                    return False
                held[gpu] = found
                gpu_locks.sign(found, job)
        return True

    def queue(self, job: str, ticket: Sequence[Any] | None) -> None:
        """Keep a job's place in the queue, or with None give it up."""
        if not ticket:
            self._tickets.give_back(job)
            return
        with gpu_locks.turn(FOLDER):
            self._tickets.take(FOLDER, job, json.dumps(ticket).encode())

    def descriptors(self, job: str, gpus: list[str]) -> list[int] | None:
        """Return the descriptors that lock these GPUs for a job, or None if another job has one.

        After a new connection, the locks are taken again.
        """
        if gpus and not self.take(job, list({*self._held.get(job, ()), *gpus})):
            return None
        return [self._held[job][gpu] for gpu in gpus]

    def release(self, job: str) -> None:
        self._tickets.give_back(job)
        for descriptor in self._held.pop(job, {}).values():
            os.close(descriptor)
