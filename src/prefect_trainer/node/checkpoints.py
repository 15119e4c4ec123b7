"""Checkpoint folders that are either complete or ignored.

Each writer syncs the folder and leaves a mark. The one that sees all the marks writes `complete.json`.
"""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

FORMAT = 1
NAME = re.compile(r"step-(?P<step>-?\d+)-(?P<job>[0-9a-z]+)-attempt-(?P<attempt>\d+)(-\d+)?")
NEEDS_RESUME = (
    "output: {output} holds another job's checkpoints. Set `resume: true` to go on from them, or choose another folder."
)
_MARKS = ".prefect-trainer"
_entered: Counter[int] = Counter()


def job_tag(job_id: str) -> str:
    return job_id.rpartition("-")[2]


def _this_run() -> tuple[str, int]:
    return job_tag(os.environ.get("TRAINER_JOB_ID", "local")), int(os.environ.get("TRAINER_ATTEMPT", "1"))


def _folders(output: Path) -> dict[Path, tuple[str, int]]:
    """Our checkpoint folders, complete or not, with the job and attempt that wrote each."""
    names = ((path, NAME.fullmatch(path.name)) for path in (output / "checkpoints").glob("step-*"))
    return {path: (name["job"], int(name["attempt"])) for path, name in names if name}


def _order(folder: Path) -> int:
    """A checkpoint's place among all in its output, from 1; 0 if it is not complete. Steps and clocks can go back."""
    try:
        return int(json.loads((folder / _MARKS / "complete.json").read_bytes())["order"])
    except (OSError, ValueError, KeyError, TypeError):
        return 0


def complete(output: Path) -> dict[Path, tuple[str, int]]:
    """The complete checkpoints, oldest first, with the job and attempt that wrote each."""
    folders = _folders(output)
    return {path: folders[path] for order, path in sorted((_order(path), path) for path in folders) if order}


def any_by_others(output: Path, job_id: str) -> bool:
    return any(job != job_tag(job_id) for job, _ in complete(output).values())


def latest(output: Path, before: tuple[str, int] | None = None) -> Path | None:
    """The newest complete checkpoint that the run `before` did not write itself."""
    return next((path for path, run in reversed(complete(output).items()) if run != before), None)


def begin(output: Path, step: int) -> Path:
    job, attempt = _this_run()
    _entered[step] += 1
    again = f"-{_entered[step]}" if _entered[step] > 1 else ""
    folder = output / "checkpoints" / f"step-{step:08d}-{job}-attempt-{attempt}{again}"
    (folder / _MARKS).mkdir(parents=True, exist_ok=True)
    return folder


def leave(folder: Path, rank: int, writers: int) -> bool:
    """Mark one writer as finished. True if that completed the checkpoint."""
    marks = folder / _MARKS
    for parent, _, files in os.walk(folder):
        for name in (*files, "."):
            _sync(Path(parent, name))
    (marks / f"rank-{rank}").touch()
    if len(list(marks.glob("rank-*"))) < writers:
        return False
    order = 1 + max((_order(path) for path in _folders(folder.parent.parent) if path != folder), default=0)
    partial = marks / f"partial-{rank}"
    partial.write_text(json.dumps({"format": FORMAT, "order": order}))
    _sync(partial)
    partial.replace(marks / "complete.json")
    _sync(marks)
    _sync(folder.parent)
    return True


def prune(output: Path) -> None:
    """Remove this job's oldest checkpoints, and those that its earlier attempts left torn."""
    import shutil  # slow to import, and few processes get here

    keep = os.environ.get("TRAINER_KEEP_CHECKPOINTS", "all")
    if keep == "all":
        return
    job, attempt = _this_run()
    whole = [path for path, run in complete(output).items() if run[0] == job]
    torn = [path for path, run in _folders(output).items() if run[0] == job and run[1] < attempt and path not in whole]
    for path in whole[: -int(keep)] + torn:
        if str(path) != os.environ.get("TRAINER_CHECKPOINT"):
            (path / _MARKS / "complete.json").unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)


def _sync(path: Path) -> None:
    # Another writer may rename or replace its own files meanwhile; it syncs them itself.
    with suppress(FileNotFoundError, PermissionError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
