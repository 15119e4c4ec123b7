"""From a process's bytes to whole lines, with progress bars thinned and secrets masked."""

from __future__ import annotations

import codecs
import json
import re
import time
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

LONGEST_LINE = 16 << 20
_CURSOR_UP = "\x1b[A"
_WIPE = re.compile(r"\r *\r")


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = set()
        for secret in filter(str.strip, secrets):
            forms |= {secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe="")}
            forms |= {line.strip() for line in secret.splitlines() if len(line.strip()) > 3}
        longest_first = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first))) if forms else None

    def __call__(self, value: Any) -> Any:
        if self._pattern is None:
            return value
        if isinstance(value, str):
            return self._pattern.sub("***", value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value


class Lines:
    """One stream. A line that is redrawn in place is shown after a second, then ever more rarely, and when it ends."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._partial = ""
        self._show_at: float | None = None
        self._interval = 1.0

    def feed(self, data: bytes) -> list[str]:
        text = self._partial + self._decoder.decode(data)
        *lines, self._partial = text.split("\n")
        if "\r" in text:
            lines = self._without_redraws(lines)
        if len(self._partial) > LONGEST_LINE:
            lines.append(self._partial)
            self._partial = ""
        return lines + self.due()

    def due(self) -> list[str]:
        if self._show_at is None or time.monotonic() < self._show_at:
            return []
        self._show_at, self._interval = None, min(self._interval * 2, 60)
        return list(filter(None, [_last_drawn(self._partial)]))

    def close(self) -> list[str]:
        rest = _last_drawn(self._partial + self._decoder.decode(b"", final=True))
        self._partial = ""
        return [rest] if rest else []

    def _without_redraws(self, lines: list[str]) -> list[str]:
        kept = [_last_drawn(line.rpartition(_CURSOR_UP)[2]) for line in lines if not _is_nested_bar(line)]
        if "\r" in self._partial[:-1]:
            self._partial = "\r" + "\r".join(self._partial.split("\r")[-2:])
            self._show_at = self._show_at or time.monotonic() + self._interval
        else:
            self._show_at = None  # the bar has ended, and half of an ordinary line must not be shown in its place
        return kept


def _is_nested_bar(line: str) -> bool:
    """Those draw with a newline, and move the cursor back up. Text that follows, or that wipes a bar, is a message."""
    _, moved, rest = line.rpartition(_CURSOR_UP)
    return bool(moved) and (not _last_drawn(rest).strip() or (rest.startswith("\r") and not _WIPE.search(rest)))


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2].replace(_CURSOR_UP, "")
