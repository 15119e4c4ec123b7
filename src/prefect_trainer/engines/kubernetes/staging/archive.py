"""The workspace of nodes that share no files with us: all that they need travels as one zip file."""

from __future__ import annotations

import io
import json
import os
import zipfile
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from prefect_trainer._remote.common import workdir
from prefect_trainer._remote.protocol import bundle_layout
from prefect_trainer._remote.setup import fetch
from prefect_trainer.outputs.local_inputs import tree
from prefect_trainer.outputs.workspace import Workspace
from prefect_trainer.packaging.requirements import read_requirements
from prefect_trainer.spec.errors import InvalidJob, SetupError

MAX_LOCAL_INPUTS = 32 << 20


class ShippedWorkspace(Workspace):
    """The code is staged on this machine, and `_remote.setup` unpacks it on the nodes."""

    cache: str  # as nodes see it
    read_only: dict[str, str]

    @cached_property
    def sources(self) -> dict[str, str]:
        """The inputs' sources, by name. One that has been fetched to this machine is given its path here."""
        return dict(self._record.plan.inputs)

    def check_inputs(self) -> None:
        for name, source in self.sources.items():
            if "://" in source and (fault := fetch.malformed(source)):
                raise InvalidJob(f"inputs.{name}: {fault}")
        try:
            self.large_inputs()
        except SetupError as error:
            raise InvalidJob(str(error)) from None

    def large_inputs(self) -> list[str]:
        """List the local inputs that the archive has no space for."""
        space, large = MAX_LOCAL_INPUTS, []
        for name, source in self.sources.items():
            size = (
                0
                if "://" in source or not os.path.exists(source)
                else sum(path.stat().st_size for path in tree(Path(source)))
            )
            if size > space:
                large.append(name)
            else:
                space -= size
        return large

    def archive(self, in_place: dict[str, str]) -> bytes:
        """Pack all that the nodes need into a zip file.

        `in_place` are the inputs that nodes already see, with their paths there.
        """
        buffer = io.BytesIO()
        try:
            with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
                self._fill(archive, in_place)
        except (FileNotFoundError, PermissionError, UnicodeError) as error:  # a disk's other faults are tried again
            raise SetupError(f"code: it could not be packed: {error}") from None
        return buffer.getvalue()

    def _nodes_use_s3(self) -> bool:
        return any(each.startswith("s3://") for each in (self._place.output, *self._record.plan.inputs.values()))

    def _fill(self, archive: zipfile.ZipFile, in_place: dict[str, str]) -> None:
        plan, code = self._record.plan, workdir.shipped(self._place.root)
        for path in tree(self._bundle):
            if path.is_file() and "__pycache__" not in path.relative_to(self._bundle).parts:
                archive.write(path, f"node/{path.relative_to(self._bundle)}")
        for name in code:
            archive.write(self._work / name, f"work/{name}")
        inputs, clients = self.sources | in_place, {}
        for name, source in self.sources.items():
            if name in in_place:
                continue
            if "://" in source:
                client = fetch.client_of(source)
                clients[client] = read_requirements([f"{client}>0"], plan.job.index_urls, set()).lines
                continue
            inputs[name] = f"inputs/{name}/{Path(source).name}"
            for path in tree(Path(source)):
                archive.write(path, f"inputs/{name}/{path.relative_to(Path(source).parent)}")
        wanted = bundle_layout.SetupRequest(
            output=self._place.output,
            resume=bool(plan.job.resume),
            cache=self.cache,
            read_only=self.read_only,
            code=code,
            requirements=plan.requirements,
            inputs=inputs,
            clients=clients,
        )
        archive.writestr(bundle_layout.FILE, json.dumps(asdict(wanted)))
