"""Unpacking what a job has written. It is data: nothing in it may touch a file outside the output, or our own."""

from __future__ import annotations

import os
import shutil
import stat
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO


class Unpacker:
    """An unpacker of a container's archives that never writes through a link.

    `places` maps each folder of the container to its place in `root`.
    """

    def __init__(self, root: Path, places: dict[str, str]) -> None:
        self._root = root.resolve()
        self._places = {source: self._root / place for source, place in places.items()}
        self._files: set[Path] = set()
        self._links: dict[Path, str] = {}
        self._skipped: list[str] = []

    def unpack(self, archive: IO[bytes], source: str, leave_out: tuple[str, ...]) -> None:
        left_out = {name.casefold() for name in leave_out}  # as macOS compares names

        def place(name: str) -> Path | None:
            parts = PurePosixPath(name.lstrip("/")).parts
            is_left_out = any(f"{'/'.join(parts)}/".casefold().startswith(f"{each}/") for each in left_out)
            inside = parts and ".." not in parts and not is_left_out
            return self._places[source].joinpath(*parts) if inside else None

        with tarfile.open(fileobj=archive, mode="r:") as tar:
            for entry in tar:
                if not (path := place(entry.name)):
                    continue
                self._make_folder(path if entry.isdir() else path.parent)
                if entry.isdir():
                    continue
                if entry.issym():
                    self._links[path] = entry.linkname
                elif path.is_dir() and not path.is_symlink():
                    self._skip(path, "a folder of that name is in the way")
                elif entry.isreg() and (content := tar.extractfile(entry)):
                    self._write(path, content, entry)
                elif entry.islnk() and (original := place(entry.linkname)) in self._files and original != path:
                    with Path(str(original)).open("rb") as content:
                        self._write(path, content, entry)
                else:
                    self._skip(path, "it is not a plain file")

    def finish(self) -> list[str]:
        """Make the links, and say what was left out. One link can change where another leads, so all are made first."""
        made = []
        for path, target in self._links.items():
            if path.is_symlink() and os.readlink(path) == target:
                continue  # the user's own, which we sent
            if os.path.realpath(path.parent) != str(path.parent) or (path.is_dir() and not path.is_symlink()):
                self._skip(path, "a folder of that name is in the way")
                continue
            path.unlink(missing_ok=True)
            path.symlink_to(self._from_here(path, target))
            made.append(path)
        for path in [path for path in made if not Path(os.path.realpath(path)).is_relative_to(self._root)]:
            self._skip(path, f"it links to {self._links[path]}, outside the output")
            path.unlink()
        return self._skipped

    def _from_here(self, link: Path, target: str) -> str:
        for source, place in self._places.items():
            if PurePosixPath(target).is_relative_to(source):
                return os.path.relpath(place / PurePosixPath(target).relative_to(source), link.parent)
        return target

    def _make_folder(self, folder: Path) -> None:
        path = self._root
        for part in folder.relative_to(self._root).parts:
            path /= part
            if path.is_symlink() or not path.is_dir():
                path.unlink(missing_ok=True)  # the job has replaced it
                path.mkdir()

    def _write(self, path: Path, content: IO[bytes], entry: tarfile.TarInfo) -> None:
        mode = entry.mode & 0o777 | 0o600
        if not path.is_symlink() and path.is_file():  # no more open than it was
            mode &= stat.S_IMODE(path.stat().st_mode) | 0o711
        partial = path.with_name(".prefect-trainer-partial")
        partial.unlink(missing_ok=True)
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            shutil.copyfileobj(content, file, 1 << 20)
        os.utime(partial, (entry.mtime, entry.mtime))
        partial.replace(path)
        self._files.add(path)

    def _skip(self, path: Path, why: str) -> None:
        self._skipped.append(f"{path.relative_to(self._root)}: {why}")
