"""The log files: one for each attempt and node, with each line's time, rank and stream in front of it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

from prefect_trainer.spec.result import LogLine

_LINE = re.compile(r"(\S+)Z \[(\S+)(?: rank (\d+))? (\w+)\] (.*)", re.DOTALL)


def log_path(folder: Path, attempt: int, node: str) -> Path:
    return folder / "logs" / f"attempt-{attempt}" / f"{node}.log"


def labelled(label: str, text: str) -> str:
    return label + text.replace("\n", "\n" + label)


def source_name(node: str, rank: int | None) -> str:
    return node if rank is None else f"{node} rank {rank}"


def format_lines(when: float, source: str, stream: str, text: str) -> bytes:
    stamp = datetime.fromtimestamp(when, timezone.utc).replace(tzinfo=None).isoformat(timespec="milliseconds")
    return (labelled(f"{stamp}Z [{source} {stream}] ", text) + "\n").encode(errors="replace")


def append_at(path: Path, size: int, data: bytes) -> int:
    """Write from `size` on, over whatever a watcher that died had written past it. Returns the new size."""
    if not size:
        path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        if file.tell() > size:
            file.truncate(size)
        file.write(data)
        file.flush()
        return os.fstat(file.fileno()).st_size


def read_lines(path: Path, offsets: dict[Path, int]) -> Iterator[LogLine]:
    """The whole lines past this file's offset, which is moved on."""
    attempt = int(path.parent.name.removeprefix("attempt-"))
    with path.open("rb") as file:
        file.seek(offsets.setdefault(path, 0))
        for line in file:
            if not line.endswith(b"\n"):
                return
            offsets[path] += len(line)
            if parts := _LINE.fullmatch(line[:-1].decode(errors="replace")):
                stamp, node, rank, stream, text = parts.groups()
                when = datetime.fromisoformat(f"{stamp}+00:00")
                yield LogLine(time=when, attempt=attempt, node=node, rank=rank and int(rank), stream=stream, text=text)
