"""Reading a node's spool. `files` is the path of that node's files, without their endings."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from prefect_trainer._remote.common import disks, spool

CHUNK = 1 << 18
KEPT_BEHIND = 4  # segments that were read, in case this watcher dies before it has written them down
LINE = 1000  # bytes, generously


def follow(
    files: Path, is_live: Callable[[], bool], since: float | None, trim: bool, is_shared: bool = False
) -> Iterator[bytes]:
    """Yield a node's output until it has ended. With `trim`, segments that are long read are removed.

    A spool that `is_shared` is written by another machine, and is polled less often.
    """
    first = files.with_name(f"{files.name}.out")
    number, offset, pace = _first_since(first, since), 0, 5 if is_shared else 1
    quiet_since, checked_at, has_ended = time.monotonic(), 0.0, False
    while True:
        chunk, size = _read_at(spool.segment(first, number), offset, is_shared)
        now = time.monotonic()
        if chunk:
            offset, quiet_since = offset + len(chunk), now
            yield chunk
        elif (size is None or size > spool.SEGMENT) and (later := [n for n in spool.segments(first) if n > number]):
            if size is None or not _read_at(spool.segment(first, number), offset, is_shared)[0]:
                number, offset = later[0], 0
                for old in spool.segments(first) if trim else ():
                    if old < number - KEPT_BEHIND:
                        spool.segment(first, old).unlink(missing_ok=True)
        elif has_ended:
            return
        elif now - checked_at > min(0.05 * pace + (now - quiet_since) / 10, 0.5):
            checked_at, has_ended = now, not is_live()
        else:
            time.sleep(pace * min(0.005 + (now - quiet_since) / 100, 0.2))


def read(files: Path, tail: int | None) -> Iterator[bytes]:
    first = files.with_name(f"{files.name}.out")
    with suppress(FileNotFoundError):  # there is no more of it
        paths = [spool.segment(first, number) for number in spool.segments(first)]
        sizes = [path.stat().st_size for path in paths]
        skip = 0 if tail is None else sum(sizes) - tail * LINE - CHUNK
        for path, size in zip(paths, sizes):
            if skip < size:
                with suppress(FileNotFoundError), path.open("rb") as file:
                    if skip > 0:
                        file.seek(skip)
                        file.readline()
                    yield file.read()
            skip -= size


def _first_since(first: Path, since: float | None) -> int:
    numbers = spool.segments(first) or [0]
    for number in numbers:
        with suppress(FileNotFoundError):
            if spool.segment(first, number).stat().st_mtime >= (since or 0):
                return number
    return numbers[-1]


def _read_at(path: Path, offset: int, is_shared: bool) -> tuple[bytes, int | None]:
    """Read a chunk at an offset, and return it with the offset of its end, which is None if the file is missing.

    The file is opened anew each time, since only then must a network disk show what is new.
    """
    if is_shared:
        disks.refresh(path)
    try:
        with path.open("rb", buffering=0) as file:
            chunk = os.pread(file.fileno(), CHUNK, offset)
    except FileNotFoundError:
        return b"", None
    return chunk, offset + len(chunk)
