"""Job ids. Under a flow they are derived, so that a retried run arrives at the same id and finds its job."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType

from prefect_trainer._remote.common import files
from prefect_trainer.local.home import home, read_notes
from prefect_trainer.local.locks import locked
from prefect_trainer.planning.planner import job_name
from prefect_trainer.spec.job import Job
from prefect_trainer.state import records
from prefect_trainer.state.records import Origin


def slug(name: str) -> str:
    """Make a name fit for a host name, and short enough to leave space for attempt, role and index."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    words = re.sub(r"[^a-z0-9]+", "-", plain).strip("-")
    return (words if words[:1].isalpha() else f"job-{words}")[:22].rstrip("-")


def fresh_id(job: Job) -> str:
    return f"{slug(job_name(job))}-{secrets.token_hex(5)}"


@contextmanager
def job_id(job: Job, backend_kind: str, origin: Origin | None) -> Iterator[str]:
    """Yield the id to prepare the job under.

    Equal jobs of one root run are told apart by the order in which they come.
    """
    if origin is None:
        yield fresh_id(job)
        return
    key = _digest(f"{origin.root} {backend_kind} {_fingerprint(job)}")
    path = home("ids") / f"{key}.json"

    def id_at(place: int) -> str:
        return f"{slug(job_name(job))}-{_digest(f'{key} {place}')[:10]}"

    with locked(path.with_suffix(".lock")):
        takers = read_notes(path).get("takers", [])
        place = next((n for n, taker in enumerate(takers) if _is_mine(taker, origin, id_at(n))), len(takers))
        yield id_at(place)
        takers[place : place + 1] = [origin.lineage]
        files.write_bytes(path, json.dumps({"format": 1, "takers": takers}).encode())


def _fingerprint(job: Job) -> str:
    """Describe a job in a way that is the same for each run of its flow.

    A worker gives each run a new copy of the project, in another folder and at times under another module name.
    """
    fields = json.dumps([job.model_dump(mode="json", exclude_defaults=True), _captured(job.function)], sort_keys=True)
    here = re.escape(json.dumps(os.getcwd())[1:-1])
    return re.sub(rf'(?<=["=]){here}(?=[/",:])|__prefect_loader_?\w*__', ".", fields)


def _is_mine(taker: list[tuple[str, int]], origin: Origin, taken_id: str) -> bool:
    """Whether this run may take a place in the sequence of equal jobs.

    A place is free again once a run above its taker has been retried, or if we took it and launched nothing.
    """
    counts = dict(origin.lineage)
    if any(counts.get(run, 0) > count for run, count in taker):
        return True
    if dict(taker) != counts:
        return False
    taken = records.find(taken_id)
    return taken is None or not (taken.attempts or taken.ended or taken.is_watched())


def _captured(function: object) -> str:
    """Serialize the plain values that a function holds. Closures and partials of one function differ only in those."""
    if isinstance(function, partial):
        values = [*function.args, *function.keywords.items()]
    else:
        cells = getattr(function, "__closure__", None) or ()
        values = [cell.cell_contents for cell in cells if cell != CellType()]
        values += getattr(function, "__defaults__", None) or ()
    return json.dumps([value for value in values if isinstance(value, int | float | str | tuple)], default=lambda _: "")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
