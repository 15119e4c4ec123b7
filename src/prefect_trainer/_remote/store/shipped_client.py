"""The bundle's copy of the client's s3fs, so that an image needs neither that nor a package index."""

from __future__ import annotations

import subprocess
import sys
from functools import cache
from pathlib import Path

NAME = "store-client"
FOLDER = Path(__file__).parents[3] / NAME
MADE_FOR, THIS_PYTHON = "python-version", "{}.{}".format(*sys.version_info)


@cache
def is_usable() -> bool:
    """Return whether the bundle has a copy of s3fs that this Python can import. It may be too new for an older one."""
    if not (FOLDER / MADE_FOR).exists():
        return False
    if (FOLDER / MADE_FOR).read_text() == THIS_PYTHON:
        return True
    probe = [sys.executable, "-c", "import sys; sys.path[0] = sys.argv[1]; import s3fs", str(FOLDER)]
    return not subprocess.call(probe, stderr=subprocess.DEVNULL)
