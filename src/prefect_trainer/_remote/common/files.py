"""Listing, sending, receiving and removing the files of a folder that a job has written.

It imports nothing of ours, so that it also runs in any image: `python -c SOURCE COMMAND FOLDER`. There its order is one
line of JSON on standard input.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import shutil
import stat
import sys
import tarfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

PARTIAL = ".prefect-trainer-partial"


def walk(
    root: Path, under: str = "", leave_out: Callable[[str], bool] = lambda _: False
) -> tuple[dict[str, os.stat_result], list[str]]:
    """The files by their paths from `root`, and the names of what is no file.

    A link counts as a file if it leads to one inside `root`. No other link is followed.
    """
    files, others, names, top = {}, [], [under], os.path.realpath(root)
    for name in names:
        path = os.path.join(top, name)
        with suppress(FileNotFoundError, NotADirectoryError):  # it has gone meanwhile
            is_link = os.path.islink(path) if name != under else os.path.realpath(path) != os.path.normpath(path)
            if is_link and not (os.path.isfile(path) and Path(os.path.realpath(path)).is_relative_to(top)):
                others.append(name)
            elif stat.S_ISDIR((facts := os.stat(path)).st_mode):
                names += (each for entry in os.listdir(path) if not leave_out(each := os.path.join(name, entry)))
            elif stat.S_ISREG(facts.st_mode):
                files[name] = facts
            else:
                others.append(name)
    return files, others


def is_plain(name: str) -> bool:
    """Whether it is a path that stays below the folder that it starts from."""
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Never half of a file, and never through a link in its place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}-{os.urandom(4).hex()}")
    try:
        write(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def send(files: dict[str, Path], stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w|", dereference=True, bufsize=1 << 18) as archive:
        for name, path in files.items():
            archive.add(path, name, recursive=False)


def receive(
    stream: IO[bytes],
    files: dict[str, Path],
    on_bytes: Callable[[int], object] = lambda _: None,
    digests: dict[str, str] | None = None,
) -> None:
    """Takes only the plain files that were asked for, each to the place that we chose for it."""
    missing = dict(files)
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for entry in archive:
            if entry.isreg() and entry.name in missing and (content := archive.extractfile(entry)):
                digest = digests and digests[entry.name]
                write_atomically(
                    missing.pop(entry.name),
                    functools.partial(copy_from, content, entry.mode, on_bytes=on_bytes, digest=digest or None),
                )
    if missing:
        raise OSError(f"{next(iter(missing))} did not arrive")


def copy_from(
    content: IO[bytes], mode: int, path: Path, on_bytes: Callable[[int], object], digest: str | None = None
) -> None:
    """With `digest`, the SHA-256 that the content must have."""
    arrived = hashlib.sha256()
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 | mode & 0o111), "wb") as file:
        while block := content.read(1 << 20):
            on_bytes(file.write(block))
            if digest:
                arrived.update(block)
    if digest and arrived.hexdigest() != digest:
        raise OSError("a file was changed while it was sent")


def mount_points() -> set[str]:
    """Empty where there is no /proc. `os.path.ismount` misses a folder of the same disk."""
    try:
        lines = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()
    except FileNotFoundError:
        return set()
    return {re.sub(r"\\(\d{3})", lambda digits: chr(int(digits[1], 8)), line.split()[4]) for line in lines}


def mount_in(root: Path) -> str | None:
    """A mount point at or below a folder."""
    top = os.path.realpath(root)
    points = mount_points() or {folder for folder, _, _ in os.walk(top) if os.path.ismount(folder)}
    return min((point for point in points if f"{point}/".startswith(f"{top}/")), default=None)


def remove_tree(root: Path) -> None:
    """Remove a folder, even if a job has made parts of it read-only. It follows no link, and refuses a mount."""
    if os.path.islink(root):
        raise OSError(f"{root} has been replaced by a link")
    if point := mount_in(root):
        raise OSError(f"a disk is mounted at {point}")
    for parent, folders, _ in os.walk(root):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink() and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                folder.chmod(0o700)
    if os.path.lexists(root):
        shutil.rmtree(root)


def discard(root: Path) -> None:
    """The same, for a folder that does no harm if it stays."""
    with suppress(OSError):
        remove_tree(root)


def describe(root: Path) -> dict[str, Any]:
    """What decides whether an output may be deleted. Times are ages, since clocks differ."""
    if point := mount_in(root):
        return {"exists": True, "mount": point, "ages": {}}
    found, others = walk(root)
    facts, now = [(name, os.lstat(root / name)) for name in (*found, *others)], time.time()
    ages = {name: now - max(each.st_mtime, each.st_ctime) for name, each in facts}
    return {"exists": os.path.lexists(root), "mount": None, "ages": ages}


def main(command: str, folder: str, trusted: str = "/") -> None:
    """The way to `trusted` may have links."""
    root, order = Path(folder), json.loads(sys.stdin.buffer.readline())
    if os.path.realpath(root) != str(Path(trusted).resolve() / root.relative_to(trusted)):
        sys.exit("a link is in its path")
    if command == "list":
        files, others = walk(root, order)
        print(json.dumps([{name: [facts.st_size, facts.st_mtime_ns] for name, facts in files.items()}, others]))
    elif command == "describe":
        print(json.dumps(describe(root)))
    elif command == "send":
        send({name: root / name for name in order}, sys.stdout.buffer)
    elif command == "receive":
        receive(sys.stdin.buffer, {name: root / name for name in order})
        os.sync()
    elif command == "copy":
        for name, source in order.items():
            write_atomically(root / name, lambda to: shutil.copy(source, to))  # noqa: B023
        os.sync()
    else:
        remove_tree(root)


if __name__ == "__main__":
    main(*sys.argv[1:])
