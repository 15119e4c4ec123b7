"""Removing the images that hold packages. An engine does not know when one was last used, so we note that."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from prefect_trainer.engines.container.transport.api import Api, Refused
from prefect_trainer.local.debug import ignoring
from prefect_trainer.local.home import home
from prefect_trainer.packaging.builds import REPOSITORY
from prefect_trainer.spec.labels import Label


def note_use(tag: str) -> None:
    with ignoring(OSError):
        _note(tag).touch()


def remove_unused(api: Api, since: float, dry_run: bool) -> Iterator[tuple[str, int]]:
    """Remove our images that were not used since `since`, and yield the name and size of each.

    The engine keeps one that a container has.
    """
    for image in api.call("GET", "/images/json").json():
        names = [name for name in image.get("RepoTags") or () if name.startswith(f"{REPOSITORY}:")]
        for name in names if Label.JOB in (image.get("Labels") or ()) else ():
            note = _note(name.rpartition(":")[2])
            if max(image["Created"], note.stat().st_mtime if note.exists() else 0) >= since:
                continue
            with ignoring(Refused):
                if not dry_run:
                    api.call("DELETE", f"/images/{name}")
                    note.unlink(missing_ok=True)
                yield name, image["Size"]


def _note(tag: str) -> Path:
    return home("images") / tag
