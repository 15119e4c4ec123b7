"""Printing data: tables on a terminal, tab-separated lines elsewhere, and JSON."""

from __future__ import annotations

import json
import logging
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from pydantic import BaseModel

from prefect_trainer.local import debug
from prefect_trainer.spec.result import JobResult

_COLOURS = {"succeeded": "green", "running": "cyan", "queued": "yellow", "failed": "red", "cancelled": "magenta"}
_COLOURS |= {"ok": "green", "warning": "yellow", "retried": "yellow", "stalled": "red"}


def print_json(data: object, *, indent: int | None = 2) -> None:
    print(json.dumps(_strict(data), indent=indent, default=str))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, header: bool = True) -> None:
    columns = [_one_line(column) for column in columns]
    cells = [[_one_line(cell) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        for row in ([[column.upper() for column in columns]] if header else []) + cells:
            print("\t".join(row))
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    shown = [n for n in range(len(columns)) if not cells or any(row[n] for row in cells)]  # a terminal is narrow
    columns, cells = [columns[n] for n in shown], [[row[n] for n in shown] for row in cells]
    first = Column(columns[0], no_wrap=True, style="bold")  # ids are there to be copied
    others = (Column(Text(name), overflow="fold") for name in columns[1:])
    table = Table(first, *others, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=header)
    for row in cells:
        table.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in row))
    Console().print(table)


def print_fields(fields: Mapping[str, object]) -> None:
    print_table(("Field", "Value"), [item for item in fields.items() if item[1] not in (None, "")], header=False)


def say(text: str) -> None:
    """Print a message for people on standard error. Standard output is kept for data."""
    print(text, file=sys.stderr, flush=True)


def show_debug_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    debug.logger.handlers, debug.logger.propagate = [handler], False
    debug.logger.setLevel(logging.DEBUG)


def show_notes(level: int) -> None:
    """Let what the library logs reach standard error, as plain lines."""
    logger = logging.getLogger("prefect_trainer")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(level)


def local_time(moment: datetime | None) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S") if moment else ""


def exit_status(result: JobResult) -> int:
    return {"failed": 1, "cancelled": 130}.get(result.status, 0)


def _one_line(cell: object) -> str:
    """Render a cell with spaces for unprintable characters, so a job's text cannot move the cursor or break a row."""
    text = "" if cell is None else str(cell)
    return "".join(char if char.isprintable() else " " for char in text)


def _strict(data: object) -> object:
    """Convert data for strict JSON, which has no NaN or infinity: they become text."""
    if isinstance(data, BaseModel):
        return _strict(data.model_dump())
    if isinstance(data, dict):
        return {key: _strict(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_strict(item) for item in data]
    if isinstance(data, float) and not math.isfinite(data):
        return json.dumps(data)
    return data.isoformat() if isinstance(data, datetime) else data
