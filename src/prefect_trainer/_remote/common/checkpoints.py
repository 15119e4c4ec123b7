"""Checkpoint folders that are either complete or ignored. One is complete once it holds `complete.json`."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prefect_trainer._remote.common import disks

FORMAT = 1
NAME = re.compile(r"step-(?P<step>-?\d+)-(?P<job>[0-9a-z]+)-attempt-(?P<attempt>\d+)(-\d+)?")
NEEDS_RESUME = (
    "output: {output} holds another job's checkpoints. Set `resume: true` to go on from them, or choose another folder."
)
PASSED_OVER = (
    "Two attempts from the checkpoint {newest} failed with no progress, so {chosen} is used. Neither is removed."
)
_MARKS = ".prefect-trainer"
COMPLETE = f"{_MARKS}/complete.json"
STAGES = f"{_MARKS}/stages.json"  # by `instrument`: the newest checkpoint of each of a script's trainings
COPIES_FOLDER = "checkpoints/.copies"  # our copies of the checkpoints that a script overwrites
READERS = "prefect-trainer/readers"  # in the output. Its file NAME@JOB is not empty while that job reads NAME.
FROM_HOME = "home"  # in place of a job's tag: a script's own checkpoint, from the output folder of an earlier run
# One of a script's own is named by its path from the output folder, and the time when it was written.
_SCRIPTS_OWN = re.compile(r"(?P<path>[^/\0][^\0]{0,1000})#\d{1,20}")
_saves_alone: Counter[int] = Counter()


def job_tag(job_id: str) -> str:
    return job_id.rpartition("-")[2]


def folder_name(job_id: str, attempt: int, step: int, earlier_saves: int) -> str:
    """`earlier_saves` is how often this attempt has saved the same step before."""
    again = f"-{earlier_saves + 1}" if earlier_saves else ""
    return f"step-{step:08d}-{job_tag(job_id)}-attempt-{attempt}{again}"


def step_of(name: str) -> int:
    parts = NAME.fullmatch(name)
    return int(parts["step"]) if parts else 0


def job_of(name: str) -> str:
    """The tag of the job that wrote it."""
    return parts["job"] if (parts := NAME.fullmatch(name)) else ""


def is_of(name: str, job_id: str) -> bool:
    return job_of(name) in (job_tag(job_id), FROM_HOME)


def being_read(sizes: Mapping[str, int]) -> set[str]:
    """The checkpoints that other jobs have as an input, from a listing of `READERS`."""
    return {path.rpartition("/")[2].partition("@")[0] for path, size in sizes.items() if size}


def is_name(name: str) -> bool:
    return bool(NAME.fullmatch(name) or (_SCRIPTS_OWN.fullmatch(name) and ".." not in relative_path(name).split("/")))


def relative_path(name: str) -> str:
    """From the output folder."""
    return own["path"] if (own := _SCRIPTS_OWN.fullmatch(name)) else f"checkpoints/{name}"


def path_of(output: Path, name: str) -> Path:
    return output / relative_path(name)


def path_on_node(output: str, work: str, path: str) -> Path:
    """A path from the output folder. A container has the working directory in a place of its own."""
    top, _, rest = path.partition("/")
    return Path(work, rest) if top == "work" else Path(output, path)


def stages(folder: Path) -> dict[str, dict[str, Any]]:
    with suppress(OSError):
        return parse_stages((folder / STAGES).read_bytes())
    return {}


def parse_stages(text: bytes) -> dict[str, dict[str, Any]]:
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {key: stage for key, stage in json.loads(text).items() if NAME.fullmatch(stage["name"])}
    return {}


def complete(output: Path) -> dict[Path, tuple[str, int]]:
    """The complete checkpoints, oldest first, with the job and attempt that wrote each."""
    folders = _folders(output)
    return {path: folders[path] for order, path in sorted((_order(path), path) for path in folders) if order}


def any_by_others(output: Path, job_id: str) -> bool:
    return any(job != job_tag(job_id) for job, _ in complete(output).values())


def latest(output: Path, passed_over: Collection[str] = (), only_of: str | None = None) -> Path | None:
    """The newest that is not passed over. If all are, the newest after all: starting over is the user's to choose."""
    newest_first = [path for path in reversed(complete(output)) if not only_of or is_of(path.name, only_of)]
    return next((path for path in newest_first if path.name not in passed_over), next(iter(newest_first), None))


def damaged(output: Path) -> list[Path]:
    """Those whose mark is there, but cannot be read. They are neither resumed from nor removed."""
    return sorted(path for path in _folders(output) if _is_marked(path) and not _order(path))


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """Make the folder, and sync it once the block has ended without error."""
    (folder / _MARKS).mkdir(parents=True, exist_ok=True)
    yield folder
    sync_tree(folder)


def sync_tree(folder: Path) -> None:
    for parent, _, files in os.walk(folder):
        for name in (*files, "."):
            sync_file(Path(parent, name))


def commit(folder: Path) -> None:
    """Mark a checkpoint as complete, and as the newest in its output."""
    marks = folder / _MARKS
    order = 1 + max((_order(path) for path in _folders(folder.parent.parent) if path != folder), default=0)
    partial = marks / f"partial-{os.getpid()}"
    partial.write_text(json.dumps({"format": FORMAT, "order": order}))
    sync_file(partial)
    partial.replace(marks / "complete.json")
    sync_file(marks)
    sync_file(folder.parent)


@contextmanager
def saving_alone(output: Path, step: int, rank: int, writers: int) -> Iterator[Path]:
    """Save with no head, as under plain torchrun: each writer leaves a mark, and the one that sees all commits."""
    _saves_alone[step] += 1
    with writing(path_of(output, folder_name("local", 1, step, _saves_alone[step] - 1))) as folder:
        yield folder
    (folder / _MARKS / f"rank-{rank}").touch()
    if len(list((folder / _MARKS).glob("rank-*"))) >= writers:
        commit(folder)


def prune(output: Path, job_id: str, keep: int, spare: str | None, passed_over: Collection[str]) -> None:
    """Remove this job's oldest checkpoints."""

    def needs(name: str) -> list[str]:
        return [stage["name"] for stage in stages(path_of(output, name)).values()]

    ours = [path.name for path, run in complete(output).items() if run[0] == job_tag(job_id)]
    for name in surplus(ours, needs, keep, spare, passed_over):
        folder = path_of(output, name)
        if _is_within_reach(folder) and not _is_read(output, name):
            with suppress(OSError):  # what cannot be unmarked must stay whole
                unmarked = (folder / COMPLETE).rename(folder / _MARKS / "pruned.json")
                if _is_read(output, name):  # a reader has come meanwhile, and may have seen the mark
                    unmarked.rename(folder / COMPLETE)
                else:
                    _remove(folder)


def surplus(
    names: list[str], needs: Callable[[str], list[str]], keep: int, spare: str | None, passed_over: Collection[str]
) -> list[str]:
    """Of `names`, oldest first, those to remove.

    `spare` stays, and so do those passed over, which do not count. So does the last of each earlier stage.
    """
    usable = [name for name in names if name not in passed_over]
    needed = {other for name in usable[-keep:] for other in needs(name)}
    return [name for name in usable[:-keep] if name not in (spare, *needed)]


def remove_partial(output: Path, job_id: str, attempt: int) -> None:
    """Remove what this job's earlier attempts left incomplete."""
    for path, (job, written_by) in _folders(output).items():
        if job == job_tag(job_id) and written_by < attempt and not _is_marked(path):
            _remove(path)


def _is_read(output: Path, name: str) -> bool:
    disks.refresh(output / READERS)
    return any(path.stat().st_size for path in (output / READERS).glob(f"{name}@*"))


def _is_within_reach(folder: Path) -> bool:
    """Whether it can be removed without going through a link, or into a mounted disk."""
    from prefect_trainer._remote.common import files  # slow to import, and few processes get here

    has_link = any(path.is_symlink() for path in (folder.parent, folder, folder / _MARKS))
    return not (has_link or os.path.realpath(folder.parent) in files.mount_points() or files.mount_in(folder))


def _remove(folder: Path) -> None:
    from prefect_trainer._remote.common import files

    if _is_within_reach(folder):
        files.discard(folder)


def _folders(output: Path) -> dict[Path, tuple[str, int]]:
    """Our checkpoint folders, complete or not, with the job and attempt that wrote each."""
    names = ((path, NAME.fullmatch(path.name)) for path in (output / "checkpoints").glob("step-*"))
    return {path: (name["job"], int(name["attempt"])) for path, name in names if name}


def _order(folder: Path) -> int:
    """A checkpoint's place among all in its output, from 1; 0 if it is not complete. Steps and clocks can go back."""
    try:
        order = json.loads((folder / COMPLETE).read_bytes())["order"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return 0
    return order if isinstance(order, int) and 0 < order < 10**15 else 0


def _is_marked(folder: Path) -> bool:
    return os.path.lexists(folder / COMPLETE)


def sync_file(path: Path) -> None:
    # Another writer may rename or replace its own files meanwhile; it syncs them itself.
    with suppress(FileNotFoundError, PermissionError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
