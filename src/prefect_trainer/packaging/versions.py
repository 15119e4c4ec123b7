"""A digest of the current contents of a local file or folder."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

LARGEST_READ = 16 << 20
MOST_READ = 256 << 20


def local_version(root: Path) -> str:
    """Return a digest of a file or folder.

    Files are hashed by content as far as that is quick, so that a fresh clone has the same digest. Beyond that, they
    are hashed by path, size and times.
    """
    paths, seen = [root] if root.is_file() else [], set()
    for parent, folders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(folders)
        seen.add(real)
        paths += [path for name in sorted(files) if (path := Path(parent, name)).is_file()]
    digest, left = hashlib.sha256(), MOST_READ
    for path in paths:
        facts = path.stat()
        cost = max(facts.st_size, 16 << 10)
        content = hashlib.sha256(path.read_bytes()).hexdigest() if cost <= min(LARGEST_READ, left) else None
        left -= cost if content else 0
        # Archives and `cp -p` set the mtime. Nothing can set the ctime.
        identity = content or (os.path.realpath(path), facts.st_mtime_ns, facts.st_ctime_ns)
        digest.update(repr((str(path.relative_to(root)), facts.st_size, identity)).encode())
    return digest.hexdigest()[:24]
