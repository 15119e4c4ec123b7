"""An output in object storage, from the launching side: holding its prefix, and completing it at the job's end."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from prefect_trainer._remote.common import checkpoints, files
from prefect_trainer._remote.common.workdir import OUR_FOLDER, made_mark
from prefect_trainer._remote.store import addresses, lease, own_folder, written
from prefect_trainer._remote.store.objects import ObjectStore, StoreError
from prefect_trainer.outputs.base import Description, Listing, OnBytes, Output
from prefect_trainer.spec.errors import DamagedRecord, InvalidJob
from prefect_trainer.state import records
from prefect_trainer.state.records import Record

STORE_TIMEOUT = 90


def require_client(address: str) -> None:
    scheme = address.partition("://")[0]
    if not importlib.util.find_spec(addresses.CLIENTS[scheme]):
        raise InvalidJob(f"output: {address} needs: pip install 'prefect-trainer[{scheme}]'")


class StoreOutput(Output):
    is_disk = False

    def __init__(self, address: str, env: Mapping[str, str], warn: Callable[[str], object]) -> None:
        require_client(address)
        self.address, self._store = address, ObjectStore(address, env, STORE_TIMEOUT, warn)
        self._login = {name: value for name, value in env.items() if name.startswith("AWS_")}

    def listing(self, under: str = "") -> Listing:
        sizes = self._store.sizes(under)
        strays = [name for name in sizes if not files.is_plain(name)]
        return Listing({name: size for name, size in sizes.items() if files.is_plain(name)}, strays)

    def describe(self) -> Description:
        found, now = self._store.details(), time.time()
        return Description(bool(found), None, {name: now - _changed_at(facts) for name, facts in found.items()})

    def get(self, paths: Mapping[str, Path], on_bytes: OnBytes = lambda _: None) -> None:
        self._store.get(paths, on_bytes)

    def put(self, paths: Mapping[str, Path]) -> None:
        self._store.put(paths)

    def read(self, names: list[str]) -> dict[str, bytes]:
        return self._store.read(names)

    def copy_from(self, source: Output, names: Mapping[str, str]) -> None:
        if isinstance(source, StoreOutput) and (source._login, source.address[:2]) == (self._login, self.address[:2]):
            self._store.copy({ours: f"{source.address}/{theirs}" for ours, theirs in names.items()})
        else:
            super().copy_from(source, names)

    def holders(self) -> set[str]:
        return {each.job for each in lease.all_of(self._store)} - {""}

    def remove(self) -> None:
        """Checkpoints lose their marks first, and our own files go last, so that it can be cut short."""
        names = [name for name in self._store.sizes() if name]
        marks = {name for name in names if name.endswith(checkpoints.COMPLETE)}
        ours = {name for name in names if name.startswith(f"{OUR_FOLDER}/")}
        for part in (marks, set(names) - marks - ours, ours):
            self._store.remove(part)
        self._store.abort_uploads("")

    def record_copy(self, job_id: str) -> Record | None:
        name = f"{OUR_FOLDER}/{job_id}/{records.COPY}"
        try:
            return records.parse(text, job_id) if (text := self._store.read([name]).get(name)) else None
        except DamagedRecord:
            return None

    def hold(self, record: Record, is_live: Callable[[Record], bool]) -> None:
        """Raise `InvalidJob` unless the job may write here: one at a time, and over another's work only to resume."""
        last = lease.current(self._store)
        while not (last.job == record.id and last.until):
            self._refuse_if_held(last, is_live)
            others = {checkpoints.job_of(each.name) for each in self.checkpoints().whole}
            if not record.plan.job.resume and others - {checkpoints.job_tag(record.id)}:
                raise InvalidJob(checkpoints.NEEDS_RESUME.format(output=self.address))
            is_empty, was_abandoned = not last.job and not self._store.sizes(), bool(last.until)
            last = lease.take(self._store, last, record.id, 0)
            if not last.job:
                raise OSError(f"{self.address} does not list what was just written there")
            if last.job == record.id and is_empty:
                self._store.write(made_mark(record.id), b"")
            if last.job == record.id and was_abandoned:
                written.merge(self._store)
        if last.until < time.time() + lease.RENEW_EVERY:
            lease.renew(self._store, last)

    def merge(self, record: Record) -> list[str]:
        """Bring the nodes' files to their places, and add the code. Returns warnings."""
        if (holder := lease.current(self._store).job) not in (record.id, ""):
            return [f"{self.address} has been taken by the job {holder}, which completes it."]
        present, clashes = written.merge(self._store)
        root, apart = record.place.root, (own_folder.FOLDERS, OUR_FOLDER)
        staged = files.walk(
            root,
            leave_out=lambda name: (
                name in apart or name.endswith("__pycache__") or name.startswith(addresses.LOGIN_FILES)
            ),
        )[0]
        self._store.put({name: root / name for name in staged if name not in present and name.isprintable()})
        return clash_warnings(clashes)

    def close(self, record: Record) -> None:
        """Upload the logs and the record, and let go of the prefix."""
        found = files.walk(record.folder, leave_out=lambda name: name in ("node", records.COPY))[0]
        self._store.put({f"{OUR_FOLDER}/{record.id}/{name}": record.folder / name for name in found})
        self._store.write(f"{OUR_FOLDER}/{record.id}/{records.COPY}", record.shared_text().encode())
        self.release(record.id)

    def release(self, job_id: str) -> None:
        if (last := lease.current(self._store)).job == job_id:
            self._store.abort_uploads("")
            lease.renew(self._store, last, lasts=0)

    def _refuse_if_held(self, last: lease.Lease, is_live: Callable[[Record], bool]) -> None:
        known = records.find(last.job) if records.ID.fullmatch(last.job) else None
        if last.until and (is_live(known) if known else last.until > time.time()):
            lapse = "" if known else f" If it has died, its hold ends within {lease.LASTS // 60} minutes."
            raise InvalidJob(
                f"output: {self.address} is in use by the job {last.job}. "
                f"Wait for it, run `prefect-trainer stop {last.job}`, or choose another prefix.{lapse}"
            )


def clash_warnings(clashes: list[str]) -> list[str]:
    if not clashes:
        return []
    names = ", ".join(clashes[:5]) + (f" and {len(clashes) - 5} more" if clashes[5:] else "")
    return [f"Several nodes wrote {names}. The lowest node's is in its place, and the others' are under nodes/."]


def is_transient(error: OSError) -> bool:
    return isinstance(error, StoreError) and error.transient


def _changed_at(facts: Mapping[str, Any]) -> float:
    """Each client of fsspec has its own name for it."""
    stamp = facts.get("LastModified") or facts.get("mtime") or facts.get("last_modified")
    return stamp.timestamp() if isinstance(stamp, datetime) else 0
