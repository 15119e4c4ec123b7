"""A job's output as users reach it from here. This is one in a folder, and the other kinds build on it."""

from __future__ import annotations

import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from prefect_trainer._remote.common import checkpoints, files
from prefect_trainer._remote.common.workdir import OUR_FOLDER
from prefect_trainer._remote.store import manifests

_PRIVATE = re.compile(rf"{OUR_FOLDER}/[^/]+/node/roles")  # a live job's arguments
OnBytes = Callable[[int], object]


@dataclass
class Listing:
    """Names are paths from the output's top. `others` are links that lead out of it, and what is no file."""

    sizes: dict[str, int]
    others: list[str] = field(default_factory=list)


@dataclass
class Description:
    exists: bool
    mount: str | None  # a mount point at or below it
    ages: dict[str, float]  # the seconds since each file was written or moved there


class Output(ABC):
    """Its calls raise `OSError`."""

    address: str
    is_disk = True  # a script finds its own checkpoints where it wrote them

    @abstractmethod
    def listing(self, under: str = "") -> Listing: ...

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def get(self, paths: Mapping[str, Path], on_bytes: OnBytes = lambda _: None) -> None:
        """For names that `listing` has given."""

    @abstractmethod
    def put(self, paths: Mapping[str, Path]) -> None: ...

    @abstractmethod
    def remove(self) -> None: ...

    def holders(self) -> set[str]:
        """The jobs that have used it, where the names of its files do not tell."""
        return set()

    def copy_from(self, source: Output, names: Mapping[str, str]) -> None:
        """Each of our names is given the source's."""
        with tempfile.TemporaryDirectory() as folder:
            paths = {name: Path(folder, str(number)) for number, name in enumerate(names)}
            source.get({names[name]: path for name, path in paths.items()})
            self.put(paths)

    def read(self, names: list[str]) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            paths = {name: Path(folder, str(number)) for number, name in enumerate(names)}
            self.get(paths)
            return {name: path.read_bytes() for name, path in paths.items()}

    def write(self, name: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "file").write_bytes(content)
            self.put({name: Path(folder, "file")})

    def checkpoints(self) -> manifests.CheckpointListing:
        return manifests.survey(self.listing("checkpoints").sizes, self.read)


class FolderOutput(Output):
    def __init__(self, root: Path) -> None:
        self.address, self._root = str(root), root

    def listing(self, under: str = "") -> Listing:
        found, others = files.walk(self._root, under, leave_out=lambda name: bool(_PRIVATE.fullmatch(name)))
        return Listing({name: facts.st_size for name, facts in found.items()}, others)

    def describe(self) -> Description:
        return Description(**files.describe(self._root))

    def get(self, paths: Mapping[str, Path], on_bytes: OnBytes = lambda _: None) -> None:
        for name, path in paths.items():
            source = (self._root / name).resolve()
            if not source.is_relative_to(self._root.resolve()):
                raise OSError(f"{name} has become a link out of the output")
            with source.open("rb") as content:
                files.write_atomically(
                    path, partial(files.copy_from, content, source.stat().st_mode, on_bytes=on_bytes)
                )

    def put(self, paths: Mapping[str, Path]) -> None:
        for name, path in paths.items():
            FolderOutput(path.parent).get({path.name: self._root / name})

    def copy_from(self, source: Output, names: Mapping[str, str]) -> None:
        source.get({theirs: self._root / ours for ours, theirs in names.items()})
        checkpoints.sync_tree(self._root / "checkpoints")

    def remove(self) -> None:
        files.remove_tree(self._root)
