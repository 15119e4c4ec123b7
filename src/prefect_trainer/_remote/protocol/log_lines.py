"""The log files: one for each attempt and node, with each line's time, rank and stream in front of it."""

from __future__ import annotations

from datetime import datetime, timezone


def log_name(attempt: int, node: str) -> str:
    return f"logs/attempt-{attempt}/{node}.log"


def labelled(label: str, text: str) -> str:
    return label + text.replace("\n", "\n" + label)


def source_name(node: str, rank: int | None) -> str:
    return node if rank is None else f"{node} rank {rank}"


def format_lines(when: float, source: str, stream: str, text: str) -> bytes:
    stamp = datetime.fromtimestamp(when, timezone.utc).replace(tzinfo=None).isoformat(timespec="milliseconds")
    return (labelled(f"{stamp}Z [{source} {stream}] ", text) + "\n").encode(errors="replace")
