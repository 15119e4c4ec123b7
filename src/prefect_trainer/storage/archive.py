"""The workspace of nodes that share no files with us: all that they need travels as one zip file."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from prefect_trainer.node.bootstrap import fetch, order, workdir
from prefect_trainer.packaging.requirements import read_requirements
from prefect_trainer.spec.errors import InvalidJob, SetupError
from prefect_trainer.storage.workspace import Workspace

MAX_LOCAL_INPUTS = 32 << 20


class ShippedWorkspace(Workspace):
    """The code is staged on this machine, and `node.bootstrap` unpacks it on the nodes."""

    cache: str  # as nodes see it
    read_only: dict[str, str]

    def check_inputs(self) -> None:
        size = 0
        for name, source in self._record.plan.inputs.items():
            if "://" in source and (fault := fetch.malformed(source)):
                raise InvalidJob(f"inputs.{name}: {fault}")
            for path in () if "://" in source else _tree(Path(source)):
                if (size := size + path.stat().st_size) > MAX_LOCAL_INPUTS:
                    raise InvalidJob(
                        f"inputs.{name}: local inputs travel with the code, up to {MAX_LOCAL_INPUTS >> 20}Mi in "
                        "all. Use hf:// or s3://, or put the files on a claim and name it in `mounts`."
                    )

    def archive(self) -> bytes:
        buffer = io.BytesIO()
        try:
            with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
                self._fill(archive)
        except (OSError, UnicodeError) as error:
            raise SetupError(f"code: it could not be packed: {error}") from None
        return buffer.getvalue()

    def _fill(self, archive: zipfile.ZipFile) -> None:
        plan, code = self._record.plan, workdir.shipped(self._place.root)
        for path in _tree(self._bundle):
            if path.is_file() and "__pycache__" not in path.relative_to(self._bundle).parts:
                archive.write(path, f"node/{path.relative_to(self._bundle)}")
        for name in code:
            archive.write(self._work / name, f"work/{name}")
        inputs, clients = dict(plan.inputs), {}
        for name, source in plan.inputs.items():
            if "://" in source:
                client = fetch.client_of(source)
                clients[client] = read_requirements([f"{client}>0"], plan.job.index_urls, set()).lines
                continue
            inputs[name] = f"inputs/{name}/{Path(source).name}"
            for path in _tree(Path(source)):
                archive.write(path, f"inputs/{name}/{path.relative_to(Path(source).parent)}")
        wanted = order.Order(
            output=self._place.output,
            resume=plan.job.resume,
            cache=self.cache,
            read_only=self.read_only,
            code=code,
            requirements=plan.requirements,
            inputs=inputs,
            clients=clients,
        )
        archive.writestr(order.FILE, json.dumps(asdict(wanted)))


def _tree(root: Path) -> Iterator[Path]:
    """A file, or a folder and all in it."""
    yield root
    for parent, folders, files in os.walk(root, followlinks=True):
        yield from (path for name in sorted(folders + files) if (path := Path(parent, name)).exists())
