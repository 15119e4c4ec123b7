"""The names of checkpoints, and their places in an output."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT = 1
NAME = re.compile(r"step-(?P<step>-?\d+)-(?P<job>[0-9a-z]+)-attempt-(?P<attempt>\d+)(-\d+)?")
NEEDS_RESUME = (
    "output: {output} holds another job's checkpoints. Set `resume: true` to go on from them, or choose another folder."
)
MARKERS = ".prefect-trainer"
COMPLETE = f"{MARKERS}/complete.json"
STAGES = f"{MARKERS}/stages.json"  # by `instrument`: the newest checkpoint of each of a script's trainings
COPIES_FOLDER = "checkpoints/.copies"  # our copies of the checkpoints that a script overwrites
READERS = "prefect-trainer/readers"  # in the output. Its file NAME@JOB is not empty while that job reads NAME.
FROM_HOME = "home"  # in place of a job's tag: a script's own checkpoint, from the output folder of an earlier run
# One of a script's own is named by its path from the output folder, and the time when it was written.
_SCRIPTS_OWN = re.compile(r"(?P<path>[^/\0][^\0]{0,1000})#\d{1,20}")


def job_tag(job_id: str) -> str:
    return job_id.rpartition("-")[2]


def folder_name(job_id: str, attempt: int, step: int, earlier_saves: int) -> str:
    """Name a checkpoint's folder. `earlier_saves` is how often this attempt has saved the same step before."""
    again = f"-{earlier_saves + 1}" if earlier_saves else ""
    return f"step-{step:08d}-{job_tag(job_id)}-attempt-{attempt}{again}"


def step_of(name: str) -> int:
    parts = NAME.fullmatch(name)
    return int(parts["step"]) if parts else 0


def is_further(before: str | None, after: str | None) -> bool:
    """Return whether `after` is a new checkpoint, and of a later step where its name tells."""
    if not after or after == before:
        return False
    return not before or not NAME.fullmatch(after) or step_of(after) > step_of(before)


def job_of(name: str) -> str:
    """Return the tag of the job that wrote a checkpoint."""
    return parts["job"] if (parts := NAME.fullmatch(name)) else ""


def is_of(name: str, job_id: str) -> bool:
    return job_of(name) in (job_tag(job_id), FROM_HOME)


def is_earlier(name: str, job_id: str, attempt: int) -> bool:
    """Return whether an earlier attempt of this job wrote the checkpoint."""
    parts = NAME.fullmatch(name)
    return bool(parts and parts["job"] == job_tag(job_id) and int(parts["attempt"]) < attempt)


def is_name(name: str) -> bool:
    return bool(NAME.fullmatch(name) or (_SCRIPTS_OWN.fullmatch(name) and ".." not in relative_path(name).split("/")))


def relative_path(name: str) -> str:
    """Return a checkpoint's path from the output folder."""
    return own["path"] if (own := _SCRIPTS_OWN.fullmatch(name)) else f"checkpoints/{name}"


def path_of(output: Path, name: str) -> Path:
    return output / relative_path(name)


def path_on_node(output: str, work: str, path: str) -> Path:
    """Locate a path from the output folder on this node. A container has the working directory in a separate place."""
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
