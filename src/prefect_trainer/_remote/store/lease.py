"""`Lease`: which job, and which launch of its nodes, may write to an output.

A store has no locks. So each taker creates the next numbered file, its epoch, which only one can. The last file names
the holder. A machine that comes back finds a later epoch than its own, and writes no more.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from dataclasses import asdict, replace

from prefect_trainer._remote.common.workdir import OUR_FOLDER
from prefect_trainer._remote.protocol.data import data
from prefect_trainer._remote.protocol.errors import SetupError
from prefect_trainer._remote.store.base import FileStore

FOLDER = f"{OUR_FOLDER}/holders"
DURATION, RENEW_EVERY = 600, 60
WRITE_TIMEOUT = 2  # for a file that its taker has created, but not filled in yet
IN_USE = (
    "output: {output} is in use by the job {job}. Wait for it, run `prefect-trainer stop {job}`, or choose another "
    "output."
)
_WITHOUT_EPOCH = f"{OUR_FOLDER}/holder"  # in outputs of records format 1 and 2: a job's id


@data
class Holder:
    epoch: int = 0
    job: str = ""  # empty if there is none, or its file cannot be read
    attempt: int = 0  # for which its nodes were launched; 0 before that
    until: float = 0  # 0 once it is released
    owner: str = ""  # the process that took it, if that was a client


def holders(store: FileStore, only_last: bool = False) -> list[Holder]:
    """Read who has held the output, oldest first."""
    epochs = [name for name in store.children(FOLDER) if name.isdecimal()]
    contents = store.read(f"{FOLDER}/{epoch}" for epoch in (epochs[-1:] if only_last else epochs))
    return [_parse(int(name.rpartition("/")[2]), content) for name, content in contents.items()]


def holder(store: FileStore) -> Holder:
    """Read who holds the output, or held it last."""
    deadline = time.monotonic() + WRITE_TIMEOUT
    while (last := holders(store, only_last=True)) and not last[0].job and time.monotonic() < deadline:
        time.sleep(0.05)
    if last:
        return last[0]
    job = store.read([_WITHOUT_EPOCH]).get(_WITHOUT_EPOCH) if store.is_disk else None
    return Holder(job=job.decode(errors="replace"), until=1) if job else Holder()


class Lease:
    def __init__(self, store: FileStore, job: str, attempt: int = 0, owner: str = "") -> None:
        self._store, self._job, self._attempt, self._owner = store, job, attempt, owner
        self._epoch = 0

    def acquire(self, refuse: Callable[[Holder], None] = lambda _: None) -> Holder:
        """Take the lease, and return its previous holder. `refuse` sees that one first, and raises if it must stay."""
        while True:
            last = holder(self._store)
            is_ours = last.job == self._job and last.epoch and last.until
            if is_ours and last.attempt >= self._attempt:
                self._epoch = last.epoch
                self._extend(last)
                return last
            if not is_ours:
                refuse(last)
            wanted = Holder(last.epoch + 1, self._job, self._attempt, time.time() + DURATION, self._owner)
            self._store.create(*_file(wanted))
            now = holder(self._store)
            if now.epoch < wanted.epoch:
                raise OSError(f"{self._store.address} does not list what was just written there")
            if (now.job, now.attempt) == (self._job, self._attempt):
                self._epoch = now.epoch
                return last

    def take_over(self) -> None:
        """Take the lease for a head, from the job's client or earlier nodes.

        Raises `SetupError` if the output is lost.
        """

        def refuse(last: Holder) -> None:
            # A network disk may not show the client's epoch yet. Then creating it fails, and the disk is read again.
            has_had_it = any(each.job == self._job for each in holders(self._store))
            if last.job and has_had_it and (last.job != self._job or last.attempt >= self._attempt):
                raise self._lost(last)

        if not self._store.is_disk:
            self.check()
        self.acquire(refuse)
        self.check()

    def check(self) -> Holder:
        """Raise `SetupError` unless these nodes may still write."""
        last = holder(self._store)
        if not last.epoch and not self._store.is_disk:
            raise SetupError(
                f"output: {self._store.address} lacks the lease that the client has written there. It was removed, or "
                "AWS_ENDPOINT_URL names another store on the nodes."
            )
        is_ours = last.job == self._job and last.until and (last.attempt <= self._attempt or not self._attempt)
        if last.job and last.epoch >= max(self._epoch, 1) and not is_ours:
            raise self._lost(last)
        return last

    def renew(self) -> None:
        """Check the lease, and extend it if that is due."""
        if (last := self.check()).job == self._job and last.epoch:
            self._extend(last)

    def release(self) -> None:
        if (last := holder(self._store)).job == self._job and last.epoch and last.until:
            self._store.abort_uploads()
            self._store.write(*_file(replace(last, until=0)))

    def _extend(self, last: Holder) -> None:
        if 0 < last.until < time.time() + DURATION - RENEW_EVERY / 2:
            self._store.write(*_file(replace(last, until=time.time() + DURATION)))

    def _lost(self, last: Holder) -> SetupError:
        why = f"has been taken by the job {last.job}" if last.job != self._job else "is no longer this attempt's"
        return SetupError(f"output: {self._store.address} {why}.")


def _file(holder: Holder) -> tuple[str, bytes]:
    """Return the name and content of a holder's file. All have one length, as a network disk may report an old size."""
    return f"{FOLDER}/{holder.epoch:06d}", json.dumps({"format": 1, **asdict(holder)}).ljust(400).encode()


def _parse(epoch: int, content: bytes) -> Holder:
    try:
        fields = json.loads(content)
        return Holder(
            epoch, str(fields["job"]), int(fields["attempt"]), float(fields["until"]), str(fields.get("owner", ""))
        )
    except (ValueError, KeyError, TypeError, OverflowError):
        return Holder(epoch)
