"""A pod's first program. It is mounted beside the parts of the job's archive, and so imports nothing of ours."""

import os
import shutil
import signal
import sys
import zipfile
from pathlib import Path


def main(scratch: Path) -> None:
    # A container's first process never sees a signal that it has no handler for, unless the signal is blocked.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    archive = scratch / "job.zip"
    with archive.open("wb") as whole:
        for part in sorted(Path(sys.argv[0]).parent.glob("part-*")):
            with part.open("rb") as file:
                shutil.copyfileobj(file, whole)
    with zipfile.ZipFile(archive) as files:
        files.extractall(scratch, [name for name in files.namelist() if name.startswith("node/")])
    sys.path[0] = os.fspath(scratch / "node")

    from prefect_trainer.node import pod

    pod.main(archive)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
