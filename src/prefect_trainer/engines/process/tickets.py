"""The queue for this machine's GPUs. A ticket is a file that its launcher keeps locked."""

from __future__ import annotations

import fcntl
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from prefect_trainer.engines.gpus import Ticket
from prefect_trainer.local import owners

_FORM = TypeAdapter(tuple[Ticket, str])  # with its owner
_ours: dict[str, tuple[Path, int]] = {}


def waiting(folder: Path) -> list[Ticket]:
    """Without those of launchers that are suspended, which would hold up all others."""
    found = []
    for path in folder.glob("ticket-*"):
        with suppress(OSError, ValueError), open(os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()  # its launcher is gone
            except BlockingIOError:
                ticket, owner = _FORM.validate_json(file.read(1 << 16))
                found += [] if owners.is_suspended(owner) else [ticket]
    return found


def take(folder: Path, ticket: Ticket) -> None:
    give_back(ticket.job)
    path = folder / f"ticket-{uuid.uuid4().hex}"
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    _ours[ticket.job] = path, descriptor
    os.fchmod(descriptor, 0o644)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.write(descriptor, json.dumps([ticket, owners.identify()]).encode())


def give_back(job_id: str) -> None:
    if held := _ours.pop(job_id, None):
        os.close(held[1])
        held[0].unlink(missing_ok=True)
