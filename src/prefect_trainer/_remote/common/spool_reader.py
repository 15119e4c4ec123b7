"""Reading a node's spool. `files` is the path of that node's files, without their endings."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from prefect_trainer._remote.common import spool

CHUNK = 1 << 18
KEPT_BEHIND = 4  # segments that were read, in case this watcher dies before it has written them down
LINE = 1000  # bytes, generously


def follow(files: Path, is_live: Callable[[], bool], since: float | None, trim: bool) -> Iterator[bytes]:
    first = files.with_name(f"{files.name}.out")
    with suppress(FileNotFoundError):  # there is no more of it
        numbers = spool.segments(first) or [0]
        number = next((n for n in numbers if spool.segment(first, n).stat().st_mtime >= (since or 0)), numbers[-1])
        while True:
            with spool.segment(first, number).open("rb", buffering=0) as file:
                yield from _until_done(file, spool.segment(first, number + 1), is_live)
            number += 1
            for old in spool.segments(first) if trim else ():
                if old < number - KEPT_BEHIND:
                    spool.segment(first, old).unlink(missing_ok=True)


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


def _until_done(file: IO[bytes], following: Path, is_live: Callable[[], bool]) -> Iterator[bytes]:
    """All of one segment: until the next has begun, or the node has ended."""
    quiet_since, checked, is_done = time.monotonic(), 0.0, False
    while True:
        if chunk := file.read(CHUNK):
            quiet_since = time.monotonic()
            yield chunk
        elif is_done:
            return
        elif following.exists():
            is_done = True
        elif (now := time.monotonic()) - checked > min(0.05 + (now - quiet_since) / 10, 0.5):
            checked, is_done = now, not is_live()
        else:
            time.sleep(min(0.005 + (now - quiet_since) / 100, 0.2))
