"""A record's second copy in our home. It has space set aside and is written in place, which a full disk allows.

Its first line has the record's serial number and its length, so that a reader can tell cheaply whether it is the newer.
"""

import os
from pathlib import Path

from prefect_trainer.local.debug import ignoring

RESERVED = 256 << 10


def write(path: Path, serial: int, text: str, *, reserve_space: bool) -> None:
    content = text.encode()
    data = b"%d %d\n%s" % (serial, len(content), content)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(data)
        file.flush()
        if not reserve_space:
            file.truncate()
        elif os.fstat(file.fileno()).st_size < RESERVED:
            with ignoring(OSError):
                os.write(file.fileno(), bytes(RESERVED - len(data)))


def read(path: Path, newer_than: int) -> bytes | None:
    with ignoring(OSError, ValueError, OverflowError), path.open("rb") as file:
        serial, length = map(int, file.readline(64).split())
        if serial > newer_than:
            return file.read(min(length, path.stat().st_size))
    return None
