"""The first program of a node that is shipped its files: `python3 entry.py SCRATCH`.

It lies beside the parts of the job's archive, and so imports nothing of ours until it has unpacked them.
"""

import os
import shutil
import signal
import sys
import zipfile
from pathlib import Path


def main(shipped: Path, scratch: Path) -> None:
    # A container's first process never sees a signal that it has no handler for, unless the signal is blocked.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    archive = scratch / "job.zip"
    with archive.open("wb") as whole:
        for part in sorted(shipped.glob("part-*")):
            with part.open("rb") as file:
                shutil.copyfileobj(file, whole)
    with zipfile.ZipFile(archive) as files:
        files.extractall(scratch, [name for name in files.namelist() if name.startswith("node/")])
    sys.path[0] = os.fspath(scratch / "node")

    from prefect_trainer._remote.setup import start, unpacking

    unpacking.set_up(archive, arrived_at=shipped.stat().st_mtime)
    start.main()


if __name__ == "__main__":
    main(Path(sys.argv[0]).parent, Path(sys.argv[1]))
