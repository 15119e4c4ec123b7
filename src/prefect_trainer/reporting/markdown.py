"""Markdown in which a job's text stays text: no picture, tag or disguised link can come of it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence


def text(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&#!$@]|:(?=/)|(?<=www)\.|^[-+])", r"\\\1", _one_line(value))


def code(value: object) -> str:
    """Format a value as inline code. Use it outside a table, where `|` needs no escape."""
    line = _one_line(value)
    ticks = _ticks(line, 1)
    return f"{ticks} {line} {ticks}" if "`" in line else f"`{line}`"


def fenced(content: str, language: str = "text", limit: int = 30_000) -> str:
    if len(content) > limit:
        content = f"{content[: limit // 3]}\n… (its middle is left out)\n{content[-limit * 2 // 3 :]}"
    content = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\ud800-\udfff]", "", content).rstrip()
    ticks = _ticks(content, 3)
    return f"{ticks}{language}\n{content}\n{ticks}"


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [columns, ["---"] * len(columns), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _one_line(value: object) -> str:
    return "".join(char if char.isprintable() else " " for char in str(value)).strip()


def _ticks(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])
