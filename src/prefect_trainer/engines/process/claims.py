"""GPU claims among all processes and users of a machine.

A claim is a lock on a file. The launcher holds it across attempts and the node inherits it, so the system frees it
when both are gone, however they went.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from prefect_trainer.engines import gpus
from prefect_trainer.engines.base import Gpus, Waiting
from prefect_trainer.engines.process import tickets
from prefect_trainer.node.agent import machine
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import InvalidJob, SetupError

FOLDER = Path("/tmp/prefect-trainer-gpus")  # not the user's own temporary folder: all users must meet here
_held: dict[str, dict[str, int]] = {}


def present() -> list[str]:
    """This machine's GPUs, narrowed as CUDA would by our own CUDA_VISIBLE_DEVICES."""
    found, allowed = machine.visible_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return found
    names = [name.strip() for name in allowed.split(",") if name.strip()]
    matches = (gpu for name in names for i, gpu in enumerate(found) if name == str(i) or gpu.startswith(name))
    return list(dict.fromkeys(matches))


def check(plan: Plan) -> None:
    """Refuse a job that this machine can never run."""
    if not gpus.wants_gpus(plan):
        return
    if any(group.resources.gpus and "CUDA_VISIBLE_DEVICES" in group.env for group in plan.groups):
        raise InvalidJob("env: CUDA_VISIBLE_DEVICES is set for each node. Name GPUs in resources.gpus instead.")
    there, allowed = present(), os.environ.get("CUDA_VISIBLE_DEVICES")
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
    with suppress(FileExistsError):
        FOLDER.mkdir()
        FOLDER.chmod(0o1777)
    held, holders = _held.setdefault(plan.id, {}), {}
    turn = _open("turn")
    try:
        fcntl.flock(turn, fcntl.LOCK_EX)
        waiting = tickets.waiting(FOLDER)
        ticket, earlier = gpus.place_in_queue(plan, there, waiting)
        reserved_by = [] if held else earlier  # what it holds from an earlier attempt stays its own
        for gpu in there if not held else ():
            descriptor = _open(gpu)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held[gpu] = descriptor
            except BlockingIOError:
                holders[gpu] = os.read(descriptor, 200).decode(errors="replace")
                os.close(descriptor)
        assigned = gpus.assign(plan, there, gpus.unreserved([gpu for gpu in there if gpu in held], reserved_by)) or {}
        chosen = {gpu for node in assigned.values() for gpu in node}
        for gpu in set(held) - chosen:
            os.close(held.pop(gpu))
        for descriptor in held.values():
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, plan.id.encode(), 0)
        if chosen:
            tickets.give_back(plan.id)
        elif ticket not in waiting:
            tickets.take(FOLDER, ticket)
    finally:
        os.close(turn)
    return assigned if chosen else gpus.waiting_for(holders, there, earlier)


def descriptors(job_id: str, uuids: list[str]) -> list[int]:
    return [_held[job_id][gpu] for gpu in uuids]


def release(job_id: str) -> None:
    tickets.give_back(job_id)
    for descriptor in _held.pop(job_id, {}).values():
        os.close(descriptor)


def _open(name: str) -> int:
    # In a sticky folder Linux refuses O_CREAT on another user's file, so creating and opening are apart.
    with suppress(FileExistsError):
        descriptor = os.open(FOLDER / name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o666)
        return descriptor
    descriptor = os.open(FOLDER / name, os.O_RDWR | os.O_NOFOLLOW)
    if os.fstat(descriptor).st_nlink > 1:
        raise PermissionError(f"{FOLDER / name} is a link to another file")
    return descriptor
