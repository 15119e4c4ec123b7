"""The log files: one for each attempt and node, with each line's time, rank and stream in front of it."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import datetime, timezone

from prefect_trainer.spec.result import LogLine

_LINE = re.compile(r"(\S+)Z \[(\S+)(?: rank (\d+))? (\w+)\] (.*)", re.DOTALL)


def log_name(attempt: int, node: str) -> str:
    return f"logs/attempt-{attempt}/{node}.log"


def labelled(label: str, text: str) -> str:
    return label + text.replace("\n", "\n" + label)


def source_name(node: str, rank: int | None) -> str:
    return node if rank is None else f"{node} rank {rank}"


def format_lines(when: float, source: str, stream: str, text: str) -> bytes:
    stamp = datetime.fromtimestamp(when, timezone.utc).replace(tzinfo=None).isoformat(timespec="milliseconds")
    return (labelled(f"{stamp}Z [{source} {stream}] ", text) + "\n").encode(errors="replace")


def parse_line(line: bytes, attempt: int) -> LogLine | None:
    """None for one that is damaged."""
    if parts := _LINE.fullmatch(line[:-1].decode(errors="replace")):
        stamp, node, rank, stream, text = parts.groups()
        with suppress(ValueError):
            when = datetime.fromisoformat(f"{stamp}+00:00")
            return LogLine(time=when, attempt=attempt, node=node, rank=rank and int(rank), stream=stream, text=text)
    return None
