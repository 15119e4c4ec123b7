"""With no container engine, the files that stand in for an engine's log: `NODE.out`, `NODE.out.1` and so on.

They are bounded, and a full disk does not end the node: what cannot be written waits in memory.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

SEGMENT = 8 << 20
MOST_SEGMENTS = 128  # as much as Docker keeps. A watcher removes those that it has read long before.
MOST_WAITING = 16 << 20
RESERVE = 128 << 10  # set aside for the last frame
LAST_WAIT = 5


def segment(first: Path, number: int) -> Path:
    return first.with_name(f"{first.name}.{number}") if number else first


def segments(first: Path) -> list[int]:
    """Return the numbers of the segments that exist, in order."""
    later = sorted(int(path.suffix[1:]) for path in first.parent.glob(f"{first.name}.*"))
    return [0, *later] if first.exists() else later


class Spool:
    """Writes to standard output, and moves that and standard error on from one file to the next."""

    def __init__(self, first: Path) -> None:
        self._first, self._reserve = first, first.with_suffix(".reserve")
        self._number, self._size = max(segments(first), default=0), os.fstat(1).st_size  # after a restart in place
        self._waiting = bytearray()
        with suppress(OSError):
            self._reserve.write_bytes(bytes(RESERVE))

    def write(self, data: bytes) -> None:
        self._waiting += data

    def flush(self) -> None:
        try:
            while self._waiting:
                written = os.write(1, self._waiting)
                self._size += written
                del self._waiting[:written]
            if self._size > SEGMENT:
                self._move_on()
        except OSError:
            if len(self._waiting) > MOST_WAITING:
                self._keep_last(MOST_WAITING // 2)

    def close(self) -> None:
        deadline = time.monotonic() + LAST_WAIT
        while self._waiting and time.monotonic() < deadline:
            time.sleep(0.2)
            self.flush()
        with suppress(OSError):
            self._reserve.unlink()
        self._keep_last(RESERVE // 2)
        self.flush()

    def _keep_last(self, size: int) -> None:
        """Drop complete lines until about `size` bytes wait.

        The first, which may be half written, and the last stay.
        """
        waiting = self._waiting
        del waiting[waiting.find(b"\n") + 1 : waiting.rfind(b"\n", 0, max(len(waiting) - size, 0)) + 1]

    def _move_on(self) -> None:
        with segment(self._first, self._number + 1).open("ab") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        self._number, self._size = self._number + 1, 0
        if self._number >= MOST_SEGMENTS:
            segment(self._first, self._number - MOST_SEGMENTS).unlink(missing_ok=True)
