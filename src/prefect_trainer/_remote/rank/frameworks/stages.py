"""Tracks, for `instrument`, which checkpoint belongs to which of a script's trainings, called stages.

A stage is known by what it trains and where it is called from, and not by its number, since a retry may skip the stages
that it finds done. Each checkpoint lists the newest of every stage, so the one that the head chooses settles them all.
"""

from __future__ import annotations

import hashlib
import json
import linecache
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from prefect_trainer import node
from prefect_trainer._remote.common import checkpoints
from prefect_trainer._remote.rank import channel, settings

_TIME = re.compile(r"\d+(?:[-_:.T ]\d+){2,}|\d{6,}")
_begun: Counter[str] = Counter()
_ranks = int(os.environ.get("WORLD_SIZE", "1"))  # before a framework changes it


class Stage:
    def __init__(self, key: str, goal: object) -> None:
        """Begin a stage, and look up its checkpoint.

        `goal` says how long it trains. A stage that had ended goes on if that has changed.
        """
        _begun[key] += 1
        self._key, self._goal = f"{key}-{_begun[key]}", repr(goal)
        known = _known().get(self._key, {})
        folder = checkpoints.path_of(node.output_dir(), known["name"]) if known else None
        self.checkpoint = folder if folder and folder.is_dir() else None
        self.had_ended = bool(self.checkpoint and known["has_ended"] and known["goal"] == self._goal)

    def warn_if_it_starts_over(self) -> None:
        is_first = sum(_begun.values()) == 1
        if is_first and not self.checkpoint and (pinned := node.latest_checkpoint()):
            tell(
                f"instrument: the first training starts from scratch, since {pinned.name} was saved by another: one "
                "with another model, learning rate, output folder or calling line."
            )

    @contextmanager
    def saving(self, step: int, has_ended: bool) -> Iterator[Path]:
        with node.checkpoint(step) as folder:
            yield folder
            known = {**_known(), self._key: {"name": folder.name, "has_ended": has_ended, "goal": self._goal}}
            if channel.rank() == 0:
                (folder / checkpoints.STAGES).write_text(json.dumps(known))
        _known().update(known)


def key_of(model: Any, folder: object, *facts: object) -> str:
    shapes = [(name, tuple(value.shape)) for name, value in model.state_dict().items() if _has_shape(value)]
    facts = (type(model).__name__, shapes, _steady(str(folder)), _calling_lines(), *facts)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def can_save(processes: int) -> bool:
    """Return whether we keep the checkpoints of a trainer with this many processes."""
    if processes != _ranks:
        tell(f"instrument: the trainer has {processes} processes and the job {_ranks}, so it is not saved or resumed.")
    return processes == _ranks and settings.read().saves


def tell(text: str) -> None:
    if channel.rank() == 0:
        channel.send("notice", text=text)


@cache
def _known() -> dict[str, dict[str, Any]]:
    pinned = node.latest_checkpoint()
    return checkpoints.stages(pinned) if pinned else {}


def _has_shape(value: Any) -> bool:
    return hasattr(value, "data_ptr") and not type(value).__name__.startswith("Uninitialized")


def _steady(folder: str) -> str:
    """Return a folder's path without the parts that differ from one attempt or job to the next."""
    path = os.path.realpath(folder).removeprefix(os.path.realpath(node.output_dir()))
    return "" if os.path.dirname(path) == tempfile.gettempdir() else _TIME.sub("", path)


def _calling_lines() -> list[str]:
    """Return the script's lines on the call stack, as text, which outlasts an edit elsewhere in the file."""
    lines, work = [], os.path.realpath(settings.read().work)
    frame: FrameType | None = sys._getframe()
    while frame:
        if os.path.realpath(frame.f_code.co_filename).startswith(f"{work}/"):
            lines.append(linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip())
        frame = frame.f_back
    return lines


def of_rank_zero(text: str, device: Any) -> str:
    """Broadcast a short text as bytes. torch's own way would unpickle what comes from the network."""
    import torch
    from torch import distributed

    if not distributed.is_available() or not distributed.is_initialized():
        return text
    place = "cpu" if distributed.get_backend() in ("gloo", "mpi") else device
    data = torch.tensor(list(text.encode().ljust(1024)), dtype=torch.uint8, device=place)
    distributed.broadcast(data, 0)
    return bytes(data.tolist()).decode().rstrip(" ")
