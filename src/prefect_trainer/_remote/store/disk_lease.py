"""The lease on an output folder that several machines share, and that any of their users may name."""

from __future__ import annotations

import time
from pathlib import Path

from prefect_trainer._remote.common import disks
from prefect_trainer._remote.protocol.errors import SetupError
from prefect_trainer._remote.store import lease
from prefect_trainer._remote.store.disk import DiskStore

IN_USE = (
    "output: {output} is in use by the job {job}. Wait for it, run `prefect-trainer stop {job}`, or choose another "
    "folder."
)
TIME_TO_WRITE = 2  # for a lease that its taker has made, but not filled in yet


def current(output: Path) -> lease.Lease:
    deadline = time.monotonic() + TIME_TO_WRITE
    while True:
        disks.refresh(output / lease.FOLDER)
        last = lease.current(DiskStore(output))
        if last.job or not last.number or time.monotonic() > deadline:
            return last
        time.sleep(0.05)


def take(output: Path, shown: str, job: str, after: str) -> None:
    """`after` is a job that is known to need it no longer. Raises `SetupError` if another has it."""
    last, store = current(output), DiskStore(output)
    if last.job == job and last.until:
        lease.renew(store, last)
        return
    if last.job == after or last.until < time.time():
        lease.take(store, last, job, 0)
        last = current(output)
    if last.job != job or not last.until:
        raise SetupError(IN_USE.format(output=shown, job=last.job))


def renew(output: Path, job: str) -> None:
    """Raises `SetupError` if another job has taken the folder since. The code there may be that one's."""
    disks.refresh(output / lease.FOLDER)
    leases = lease.all_of(DiskStore(output))
    if all(each.job != job for each in leases):  # it takes none, or this machine does not see it yet
        return
    if leases[-1].job != job:
        raise SetupError(f"output: the folder has been taken by the job {leases[-1].job}.")
    if 0 < leases[-1].until < time.time() + lease.LASTS - lease.RENEW_EVERY:
        lease.renew(DiskStore(output), leases[-1])


def release(output: Path, job: str) -> None:
    if (last := current(output)).job == job and last.until:
        lease.renew(DiskStore(output), last, lasts=0)
