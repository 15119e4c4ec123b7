"""A rank's part in saving a checkpoint."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect_trainer._remote.common import checkpoints, files
from prefect_trainer._remote.store.checkpoints import Checkpoints, Manifest
from prefect_trainer._remote.store.folder import FolderStore

_saves_alone: Counter[int] = Counter()


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """Make the folder, and sync it once the block has ended without error."""
    (folder / checkpoints.MARKERS).mkdir(parents=True, exist_ok=True)
    yield folder
    files.sync_tree(folder)


@contextmanager
def saving_alone(output: Path, step: int, rank: int, writers: int) -> Iterator[Path]:
    """Save with no head, as under plain torchrun: each writer leaves a marker, and the one that sees all commits."""
    _saves_alone[step] += 1
    name = checkpoints.folder_name("local", 1, step, _saves_alone[step] - 1)
    with writing(checkpoints.path_of(output, name)) as folder:
        yield folder
    (folder / checkpoints.MARKERS / f"rank-{rank}").touch()
    if len(list((folder / checkpoints.MARKERS).glob("rank-*"))) >= writers:
        Checkpoints(FolderStore(output)).commit(Manifest(name))


def latest(output: Path) -> Path | None:
    newest = Checkpoints(FolderStore(output)).newest()
    return output / newest.folder if newest else None
