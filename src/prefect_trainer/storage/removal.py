"""Whether an output may be deleted: only one that was made for its job, and that no other job needs."""

from __future__ import annotations

import os
import re

from prefect_trainer.node.bootstrap.workdir import OUR_FOLDER, made_mark
from prefect_trainer.storage import records
from prefect_trainer.storage.outputs import Output
from prefect_trainer.storage.records import Record

_OF_A_JOB = re.compile(rf"(?:^|/){OUR_FOLDER}/({records.ID.pattern}-[0-9a-f]{{10}})(?:/|\.attempt$|\.made$)")


def objection(record: Record, output: Output) -> str | None:
    for other in records.all_records():
        if other.id != record.id and not other.cleaned and any(_overlap(output.address, each) for each in _uses(other)):
            return f"the job {other.id} uses it, and has not ended"
    listing = output.listing()
    if not listing.sizes and not listing.others:
        return None
    writers = {found[1] for name in listing.sizes if (found := _OF_A_JOB.search(name))} | output.holders()
    is_default = not record.plan.job.output and record.id in writers
    if not is_default and made_mark(record.id) not in listing.sizes:
        return "it was not made for this job"
    if others := sorted(writers - {record.id}):
        return f"the job {others[0]} has written there too"
    return None


def _uses(record: Record) -> list[str]:
    mounts = record.plan.mounts_over(record.backend.get("mounts", []))
    claims = [f"pvc://{each.src}/{each.subpath or ''}" for each in mounts if each.type == "claim"]
    binds = [each.src for each in mounts if each.type == "bind"]
    return [record.place.output, *(each.partition("?")[0] for each in record.plan.inputs.values()), *binds, *claims]


def _overlap(one: str, other: str) -> bool:
    one, other = ((each if "://" in each else os.path.realpath(each)).rstrip("/") + "/" for each in (one, other))
    return one.startswith(other) or other.startswith(one)
