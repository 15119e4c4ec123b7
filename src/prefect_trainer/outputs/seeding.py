"""Copying another job's newest complete checkpoint into our own output, for `resume: JOB_ID`."""

from __future__ import annotations

import posixpath

from prefect_trainer._remote.common import checkpoints
from prefect_trainer._remote.common.workdir import made_marker
from prefect_trainer._remote.store.base import FileStore
from prefect_trainer._remote.store.checkpoints import Checkpoints, Manifest
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.result import JobResult
from prefect_trainer.state.records import Record


def choose(source: FileStore, theirs: JobResult, ours: Record) -> list[Manifest]:
    """Choose the checkpoint to copy, and list it last, after those that it needs.

    Raises `InvalidJob` if there is none that we could use.
    """
    path = (theirs.checkpoint or "").removeprefix(f"{theirs.output}/")
    is_scripts_own = path and not checkpoints.NAME.fullmatch(path.removeprefix("checkpoints/"))
    found = Checkpoints(source)
    chosen = scripts_own(source, theirs.id, path) if is_scripts_own else found.to_copy(found.newest())
    if not chosen:
        raise InvalidJob(f"resume: the job {theirs.id} has no complete checkpoint in {source.address}.")
    if bool(chosen[-1].own) != bool(ours.plan.job.checkpoint_glob):
        how = "with" if chosen[-1].own else "without"
        raise InvalidJob(f"resume: the job {theirs.id} saved {how} `checkpoint_glob`, so this one must run {how} it.")
    return chosen


def copy(chosen: list[Manifest], source: FileStore, target: FileStore, job_id: str) -> None:
    if {each.name for each in Checkpoints(target).complete} - {each.name for each in chosen}:
        raise InvalidJob(
            f"output: {target.address} has checkpoints of its own. "
            "Set `resume: true` to go on from those, or choose another output."
        )
    if not target.exists():
        target.write(made_marker(job_id), b"")
    for manifest in chosen:
        theirs, ours = (manifest.folder_on_disk if each.is_disk else manifest.folder for each in (source, target))
        target.copy_from(source, {posixpath.join(ours, file): posixpath.join(theirs, file) for file in manifest.files})
        if ours == manifest.folder:
            target.write(manifest.marker, manifest.content())


def scripts_own(source: FileStore, job_id: str, path: str) -> list[Manifest]:
    sizes = source.sizes(path)
    folder = posixpath.dirname(path) if path in sizes else path
    inside = {posixpath.relpath(name, folder or "."): size for name, size in sizes.items()}
    return [Manifest(checkpoints.folder_name(job_id, 1, 0, 0), 1, inside, path, path in sizes)] if sizes else []
