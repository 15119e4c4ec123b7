"""The files that ranks write their stacks to when they are signalled. See `hooks`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import IO


class Stacks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "stacks"
        self._folder.mkdir()
        self._open: dict[tuple[int, int], IO[str]] = {}  # by rank and process

    def hold(self, rank: int, pid: int) -> None:
        """Open a process's file, so that it can still be read if the folder is cleaned away."""
        if (rank, pid) not in self._open:
            with suppress(OSError):
                self._open[rank, pid] = (self._folder / f"{rank}-{pid}").open(errors="replace")

    def hold_all(self, living: set[int]) -> set[int]:
        """Those of these processes that have a file."""
        for path in self._folder.glob("*-*"):
            rank, pid = map(int, path.name.split("-"))
            if pid in living:
                self.hold(rank, pid)
        return living & {pid for _, pid in self._open}

    def read(self) -> str:
        dumps = ((rank, pid, self._open[rank, pid].read()) for rank, pid in sorted(self._open))
        return "".join(f"rank {rank} (pid {pid}):\n{dump}\n" for rank, pid, dump in dumps if dump)
