"""Appending to a job's logs, metrics and events in a way that no disk can make fail."""

import time
from collections.abc import Callable

from prefect_trainer.state.append_only import Folders

MOST_WAITING = 64 << 20
MOVE_BACK_EVERY = 3


class LogWriter:
    """A writer of a job's append-only files. What neither the output nor our home takes waits in memory."""

    def __init__(self, folders: Folders, warn: Callable[[str], None]) -> None:
        self._folders, self._warn = folders, warn
        self._waiting: dict[str, tuple[int, bytearray]] = {}  # by name, with the offset
        self._moved_at = time.monotonic()

    @property
    def is_behind(self) -> bool:
        return bool(self._waiting)

    def append(self, name: str, size: int, data: bytes) -> int:
        """Write from `size` on, and give the new size."""
        if name not in self._waiting and (written := self._write(name, size, data)) is not None:
            return written
        offset, waiting = self._waiting.setdefault(name, (size, bytearray()))
        waiting += data
        if sum(len(each) for _, each in self._waiting.values()) > MOST_WAITING:
            self._give_up()
            return offset
        return offset + len(waiting)

    def append_line(self, name: str, line: bytes) -> None:
        """Append a line after the file's last complete line."""
        self.append(name, self._folders.file(name).size_of_complete_lines(), line)

    def catch_up(self) -> None:
        for name, (offset, data) in list(self._waiting.items()):
            if self._write(name, offset, bytes(data)) is not None:
                del self._waiting[name]
        if time.monotonic() - self._moved_at > MOVE_BACK_EVERY:
            self._moved_at = time.monotonic()
            self._folders.move_back()

    def finish(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._waiting and time.monotonic() < deadline:
            time.sleep(0.1)
            self.catch_up()
        if self._waiting:
            self._give_up()
        self._folders.move_back()

    def _write(self, name: str, offset: int, data: bytes) -> int | None:
        main, overflow = self._folders.main, self._folders.overflow
        try:
            size, why = self._folders.file(name).write_at(offset, data)
        except OSError as error:
            self._warn(f"The job's logs cannot be written to {main} or {overflow}: {error.strerror}. Trying again.")
            return None
        if why:
            self._warn(f"The job's logs cannot be written to {main}: {why.strerror}. Meanwhile they go to {overflow}.")
        return size

    def _give_up(self) -> None:
        self._waiting.clear()
        self._warn("Some of the job's logs are lost, since no disk would take them.")
