"""A job's Dockerfile with its context, and a name for their content."""

from __future__ import annotations

import hashlib
import os
import re
import tarfile
from pathlib import Path
from typing import IO

from pydantic import BaseModel

from prefect_trainer.packaging.versions import local_version
from prefect_trainer.spec.errors import InvalidJob, shown

REPOSITORY = "localhost/prefect-trainer-packages"  # of all images that we make
DOCKERFILE = ".prefect-trainer.Dockerfile"  # in the archive, since it may lie outside the context
MOST_FILES = 100_000


class Build(BaseModel):
    dockerfile: Path
    context: Path
    left_out: list[Path]  # outputs, and our own folder
    tag: str = ""

    @classmethod
    def of(cls, dockerfile: str, context: Path | None, left_out: set[Path]) -> Build:
        path = Path(os.path.abspath(os.path.expanduser(dockerfile)))
        if not path.is_file():
            raise InvalidJob(f"dockerfile: {shown(path)} is not a file")
        build = cls(dockerfile=path, context=context or path.parent, left_out=sorted(left_out))
        try:
            build.tag = build.digest()
        except (OSError, UnicodeError) as error:
            raise InvalidJob(f"dockerfile: {error}") from None
        return build

    @property
    def image(self) -> str:
        return f"{REPOSITORY}:{self.tag}"

    def digest(self) -> str:
        def version(path: Path) -> object:
            return (
                os.readlink(path)
                if path.is_symlink()
                else path.is_dir() or (local_version(path), os.access(path, os.X_OK))
            )

        content = [self.dockerfile.read_bytes(), *((name, version(self.context / name)) for name in self._names())]
        return "build-" + hashlib.sha256(repr(content).encode()).hexdigest()[:24]

    def write_archive(self, stream: IO[bytes]) -> None:
        def as_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
            entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
            return entry

        with tarfile.open(fileobj=stream, mode="w") as archive:
            archive.add(self.dockerfile.resolve(), DOCKERFILE, filter=as_root)
            for name in self._names():
                archive.add(self.context / name, name, recursive=False, filter=as_root)

    def _names(self) -> list[str]:
        """List the paths in the build context that are not ignored.

        The list is empty for a Dockerfile that takes nothing from its context, so that edits to the code build nothing.
        """
        from docker.utils.build import exclude_paths  # slow to import

        text = self.dockerfile.read_text("utf-8-sig")
        if not re.search(r"^\s*(ONBUILD\s+)?(COPY|ADD)\s+(?!--from)|--mount=(?!type=(cache|tmpfs))", text, re.I | re.M):
            return []
        files = (Path(f"{self.dockerfile}.dockerignore"), self.context / ".dockerignore")
        lines = next((file.read_text("utf-8-sig") for file in files if file.exists()), "").splitlines()
        rules = [line for line in map(str.strip, lines) if line and not line.startswith("#")]
        rules += (str(path.relative_to(self.context)) for path in self.left_out if self.context in path.parents)
        names = sorted(exclude_paths(str(self.context), [*rules, "**/__pycache__"], dockerfile=DOCKERFILE))
        if len(names) > MOST_FILES:
            raise InvalidJob(f"dockerfile: its context has over {MOST_FILES:,} files. List folders in .dockerignore.")
        return names
