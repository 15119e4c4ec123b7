"""Where a job's files are, as its record keeps that."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from prefect_trainer.local.home import home
from prefect_trainer.node import checkpoints
from prefect_trainer.node.bootstrap.workdir import OUR_FOLDER
from prefect_trainer.transports.containers.specs import Image


class Sharing(BaseModel):
    """What was done so that containers can use the folder, and must be undone when the job ends."""

    lent_to: dict[str, Image] = {}  # other users who may write in it, with an image that knows each
    volumes: Literal["empty", "filled", "fetched"] | None = None  # set once the engine is known not to see the folder
    carrier_image: str = ""


class Place(BaseModel):
    output: str  # as users are told it
    root: Path  # the same, or for an output elsewhere, the folder that stands for it on this machine
    sharing: Sharing = Sharing()

    @property
    def awaits_files(self) -> bool:
        """Whether files may yet be copied into the folder, though no node runs."""
        return self.sharing.volumes is not None

    def not_code(self) -> set[Path]:
        """The folders that must not be shipped with the code."""
        return {home(), self.root, *(self.root / name for name in ("work", "checkpoints", OUR_FOLDER))}

    def checkpoint(self, name: str | None) -> str | None:
        return f"{self.output}/{checkpoints.relative_path(name)}" if name else None


def local_root(output_root: str | None) -> Path:
    return Path(os.path.abspath(os.path.expanduser(output_root))) if output_root else home("runs")


def local_place(output_root: str | None, output: str | None, default: str) -> Place:
    """A folder on this machine. `default` starts from the root."""
    path = Path(os.path.abspath(os.path.expanduser(output))) if output else local_root(output_root) / default
    return Place(output=str(path), root=path)
