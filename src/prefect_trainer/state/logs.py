"""Reading what `_remote.protocol.log_lines` has written."""

from __future__ import annotations

import re
from datetime import datetime

from prefect_trainer.local.debug import ignoring
from prefect_trainer.spec.result import LogLine

_LINE = re.compile(r"(\S+)Z \[(\S+)(?: rank (\d+))? (\w+)\] (.*)", re.DOTALL)


def parse_line(line: bytes, attempt: int) -> LogLine | None:
    """Parse a line of a log file, or return None if it is damaged."""
    if parts := _LINE.fullmatch(line[:-1].decode(errors="replace")):
        stamp, node, rank, stream, text = parts.groups()
        with ignoring(ValueError):
            when = datetime.fromisoformat(f"{stamp}+00:00")
            return LogLine(time=when, attempt=attempt, node=node, rank=rank and int(rank), stream=stream, text=text)
    return None
