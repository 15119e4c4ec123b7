"""Inputs from a claim, for a job that runs elsewhere. The record of the job that wrote one tells its cluster."""

from __future__ import annotations

import hashlib
import os
import posixpath
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from prefect_trainer.engines.outputs import Opener
from prefect_trainer.local.home import home
from prefect_trainer.local.waiting import Progress, patiently
from prefect_trainer.node.bootstrap.workdir import OUR_FOLDER
from prefect_trainer.spec.errors import EngineError, InvalidJob, SetupError
from prefect_trainer.storage import records
from prefect_trainer.storage.records import Record


def writer_of(name: str, source: str) -> tuple[Record, str]:
    """The newest job whose output holds it, and its path from there."""
    for record in reversed(records.all_records()):
        if f"{source.rstrip('/')}/".startswith(f"{record.place.output}/"):
            return record, source.removeprefix(record.place.output).strip("/")
    raise InvalidJob(
        f"inputs.{name}: {source} is in the output of no job in `prefect-trainer list`, so its cluster is not known. "
        "Fetch it with `prefect-trainer cp`, and give that path."
    )


def version(name: str, source: str) -> str:
    record, path = writer_of(name, source)
    with Opener() as opener:
        return opener.of_job_on_claim(record).version(path)


def fetch(name: str, source: str, progress: Progress) -> Path:
    """Into the cache of inputs, unless this version is there."""
    record, path = writer_of(name, source)
    folder = home("inputs", hashlib.sha256(os.fsencode(f"{record.id} {source}")).hexdigest()[:16])
    last = source.rstrip("/").rpartition("/")[2]

    def download(opener: Opener) -> Path:
        output = opener.of_job_on_claim(record)
        if not (whole := folder / f"version-{output.version(path)}").exists():
            names = [each for each in output.listing(path).sizes if path or not each.startswith(f"{OUR_FOLDER}/")]
            if not names:
                raise FileNotFoundError("there is no file at or under this path")
            partial = Path(tempfile.mkdtemp(prefix="partial-", dir=folder))
            opener.callback(shutil.rmtree, partial, ignore_errors=True)
            paths = {each: partial / last / posixpath.relpath(each, path or ".") for each in names}
            output.get(paths)
            for each in (partial, *partial.rglob("*")):
                each.chmod(0o755 if each.is_dir() else 0o444 | each.stat().st_mode & 0o111)
            with suppress(OSError):  # another job was quicker
                partial.rename(whole)
        os.utime(whole)
        return whole / last

    progress.note(f"Input {name} ({source}): fetching")
    try:
        with Opener() as opener:
            return patiently(lambda: download(opener), progress)
    except (OSError, EngineError) as error:
        raise SetupError(f"inputs.{name}: {source}: {error}") from None
