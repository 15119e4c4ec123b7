"""A store in a folder of this machine."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from prefect_trainer._remote.common import files
from prefect_trainer._remote.store.base import Store


class DiskStore(Store):
    def __init__(self, root: Path) -> None:
        self.address, self._root = str(root), root

    def sizes(self, under: str = "") -> dict[str, int]:
        return {name: size for name, (size, _) in states(self._root, under).items()}

    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        return {name: (self._root / name).read_bytes() for name in names if (self._root / name).exists()}

    def write(self, name: str, content: bytes) -> None:
        files.write_atomically(self._root / name, lambda path: path.write_bytes(content))

    def create(self, name: str, content: bytes) -> None:
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError, PermissionError), (self._root / name).open("xb") as file:  # sshfs says either
            file.write(content)

    def copy(self, sources: Mapping[str, str]) -> None:
        for name, source in sources.items():
            files.write_atomically(self._root / name, partial(shutil.copy, source))

    def remove(self, names: Iterable[str]) -> None:
        for name in list(names):
            (self._root / name).unlink(missing_ok=True)
            if name.startswith("checkpoints/step-"):  # no one writes into these any more
                with suppress(OSError):
                    os.removedirs((self._root / name).parent)


def states(root: Path, under: str) -> dict[str, list[int]]:
    found = files.walk(root, under, leave_out=lambda name: files.PARTIAL in name)[0]
    return {name: [facts.st_size, facts.st_mtime_ns] for name, facts in found.items()}
