"""GPU claims among all processes and users of a machine.

A claim is a lock on a file. The launcher holds it across attempts and the node inherits it, so the system frees it
when both are gone, however they went.
"""

from __future__ import annotations

import json
import os

from pydantic import TypeAdapter

from prefect_trainer._remote.common import gpu_locks, gpu_use, machine
from prefect_trainer._remote.common.gpu_locks import FOLDER
from prefect_trainer.engines.base import Gpus, Waiting
from prefect_trainer.engines.common import gpus
from prefect_trainer.local import owners
from prefect_trainer.local.debug import ignoring
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import InvalidJob, SetupError

_TICKET = TypeAdapter(tuple[gpus.Ticket, str])  # with its owner
_tickets = gpu_locks.Tickets()
_held: dict[str, dict[str, int]] = {}


def check(plan: Plan) -> None:
    """Refuse a job that this machine can never run."""
    if not gpus.wants_gpus(plan):
        return
    if any(group.resources.gpus and "CUDA_VISIBLE_DEVICES" in group.env for group in plan.groups):
        raise InvalidJob("env: CUDA_VISIBLE_DEVICES is set for each node. Name GPUs in resources.gpus instead.")
    there, allowed = machine.allowed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    narrowed = "" if allowed is None else f" Only those in CUDA_VISIBLE_DEVICES={allowed!r} count."
    if not there:
        raise InvalidJob(f"resources.gpus: nvidia-smi is missing, or lists no GPU on this machine.{narrowed}")
    try:
        gpus.assign(plan, there, there)
    except SetupError as error:
        raise InvalidJob(f"{error}{narrowed}") from None


def claim(plan: Plan, there: list[str]) -> Gpus | Waiting:
    gpus.assign(plan, there, there)
    try:
        return _claim(plan, there)
    except OSError as error:
        raise SetupError(f"resources.gpus: GPUs are claimed in {FOLDER}, which cannot be used: {error}") from None


def _claim(plan: Plan, there: list[str]) -> Gpus | Waiting:
    held, holders = _held.setdefault(plan.id, {}), {}
    with gpu_locks.turn(FOLDER):
        waiting = _waiting()
        ticket, earlier = gpus.place_in_queue(plan, there, waiting)
        reserved_by = [] if held else earlier  # what it holds from an earlier attempt stays its own
        is_new = not held
        for gpu in there if is_new else ():
            if isinstance(found := gpu_locks.try_lock(FOLDER, gpu), str):
                holders[gpu] = found
            else:
                held[gpu] = found
        for gpu, holder in gpu_use.holders().items() if is_new and held else ():
            if gpu in held:
                os.close(held.pop(gpu))
                holders[gpu] = holder
        assigned = gpus.assign(plan, there, gpus.unreserved([gpu for gpu in there if gpu in held], reserved_by)) or {}
        chosen = {gpu for node in assigned.values() for gpu in node}
        for gpu in set(held) - chosen:
            os.close(held.pop(gpu))
        for descriptor in held.values():
            gpu_locks.sign(descriptor, plan.id)
        if chosen:
            _tickets.give_back(plan.id)
        elif ticket not in waiting:
            _tickets.take(FOLDER, plan.id, json.dumps([ticket, owners.identify()]).encode())
    return assigned if chosen else gpus.waiting_for(holders, there, earlier)


def descriptors(job_id: str, uuids: list[str]) -> list[int]:
    return [_held[job_id][gpu] for gpu in uuids]


def release(job_id: str) -> None:
    _tickets.give_back(job_id)
    for descriptor in _held.pop(job_id, {}).values():
        os.close(descriptor)


def _waiting() -> list[gpus.Ticket]:
    """Without those of launchers that are suspended, which would hold up all others."""
    found = []
    for content in gpu_locks.tickets(FOLDER):
        with ignoring(ValueError):
            ticket, owner = _TICKET.validate_json(content)
            found += [] if owners.is_suspended(owner) else [ticket]
    return found
