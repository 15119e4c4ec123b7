"""Which job holds a prefix. A store has no locks, so each taker makes the next numbered file, which only one can."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from prefect_trainer._remote.common.workdir import OUR_FOLDER
from prefect_trainer._remote.protocol.data import data
from prefect_trainer._remote.protocol.errors import SetupError

if TYPE_CHECKING:
    from prefect_trainer._remote.store.base import Store

FOLDER = f"{OUR_FOLDER}/holders"
LASTS, RENEW_EVERY = 600, 60


@data
class Lease:
    number: int = 0
    job: str = ""
    attempt: int = 0  # 0 until a head has started
    until: float = 0  # 0 once it is released


def all_of(store: Store, only_last: bool = False) -> list[Lease]:
    """Oldest first."""
    names = sorted(name for name in store.sizes(FOLDER) if name.removeprefix(f"{FOLDER}/").isdecimal())
    leases = []
    for name, content in store.read(names[-1:] if only_last else names).items():
        leases.append(Lease(int(name.rpartition("/")[2])))
        with suppress(ValueError, KeyError, TypeError):
            fields = json.loads(content)
            leases[-1] = Lease(leases[-1].number, str(fields["job"]), int(fields["attempt"]), float(fields["until"]))
    return leases


def current(store: Store) -> Lease:
    return next(iter(all_of(store, only_last=True)), Lease())


def take(store: Store, last: Lease, job: str, attempt: int) -> Lease:
    """Try to follow `last`. Gives the lease that stands afterwards, which may be another job's."""
    wanted = Lease(last.number + 1, job, attempt, time.time() + LASTS)
    store.create(_name(wanted), _content(wanted))
    return current(store)


def require(store: Store, job: str, attempt: int) -> Lease:
    """Raises `SetupError` unless this attempt may write. So a machine that comes back finds that its own is over."""
    lease = current(store)
    if not lease.job:
        raise SetupError(
            f"output: {store.address} lacks the mark that the launching side has left there. It was removed, or "
            "AWS_ENDPOINT_URL names another store on the nodes."
        )
    if lease.job != job or lease.attempt > attempt or not lease.until:
        raise SetupError(f"output: {store.address} is no longer this attempt's. It is with the job {lease.job}.")
    return lease


def renew(store: Store, lease: Lease, lasts: float = LASTS) -> None:
    store.write(_name(lease), _content(replace(lease, until=time.time() + lasts if lasts else 0)))


def _name(lease: Lease) -> str:
    return f"{FOLDER}/{lease.number:06d}"


def _content(lease: Lease) -> bytes:
    return json.dumps({"format": 1, **asdict(lease)}).encode()
