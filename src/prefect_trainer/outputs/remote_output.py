"""An output on a claim or on a host's disk. A Python that sees it runs `_remote.common.files` for us."""

from __future__ import annotations

import hashlib
import inspect
import io
import json
import os
import posixpath
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

from prefect_trainer._remote.common import files
from prefect_trainer.local import debug
from prefect_trainer.local.console import Console
from prefect_trainer.local.debug import ignoring
from prefect_trainer.local.waiting import in_background
from prefect_trainer.outputs.base import Description, Listing, OnBytes, Output

RunPython = Callable[[list[str], Console], int]
HelperPods = Callable[[frozenset[str]], RunPython]  # of one cluster, by the claims that each mounts


def is_remote(address: str) -> bool:
    return address.startswith(("pvc://", "ssh://"))


class RemoteOutput(Output):
    """`folder` is where that Python sees it. Only the way to `trusted` may have links."""

    def __init__(self, address: str, folder: str, python: RunPython, trusted: str = "/") -> None:
        self.address, self._folder, self._python, self._trusted = address, folder, python, trusted

    def listing(self, under: str = "") -> Listing:
        found, others = self.states(under)
        return Listing({name: int(size) for name, (size, _) in found.items()}, others)

    def describe(self) -> Description:
        self._run("describe", None, answer := io.BytesIO())
        return Description(**json.loads(answer.getvalue()))

    def version(self, under: str) -> str:
        return hashlib.sha256(repr(sorted(self.states(under)[0].items())).encode()).hexdigest()[:16]

    def get(self, paths: Mapping[str, Path], on_bytes: OnBytes = lambda _: None) -> None:
        if not paths:
            return
        reader, writer = os.pipe()

        def send() -> None:
            with open(writer, "wb") as stream:
                self._run("send", list(paths), stream)

        sent = in_background(send)
        try:
            with open(reader, "rb") as stream:
                files.receive(stream, dict(paths), on_bytes)
                stream.read()
        except (tarfile.TarError, OSError) as error:
            with ignoring(BrokenPipeError):
                sent.result()  # its error is the cause
            raise OSError(f"{self.address}: {error}") from None
        sent.result()

    def put(self, paths: Mapping[str, Path]) -> None:
        self._run("receive", list(paths), io.BytesIO(), lambda stream: files.send(dict(paths), stream))

    def remove(self) -> None:
        self._run("remove", None, io.BytesIO())

    def states(self, under: str) -> tuple[dict[str, list[int]], list[str]]:
        """Each file's size and time, and the names of what is no file."""
        self._run("list", under, answer := io.BytesIO())
        found, others = json.loads(answer.getvalue())
        return {name: facts for name, facts in found.items() if files.is_plain(name)}, [*map(str, others)]

    def _run(
        self,
        command: str,
        order: object,
        stdout: IO[bytes],
        more_input: Callable[[IO[bytes]], None] = lambda _: None,
        python: RunPython | None = None,
    ) -> None:
        run, errors = python or self._python, io.BytesIO()
        reader, writer = os.pipe()

        def feed() -> None:
            with open(writer, "wb") as stream:
                stream.write(json.dumps(order).encode() + b"\n")
                more_input(stream)

        fed = in_background(feed)
        try:
            exit_code = run(
                ["-c", inspect.getsource(files), command, self._folder, self._trusted], Console(reader, stdout, errors)
            )
        finally:
            os.close(reader)
        if exit_code:
            printed = errors.getvalue().decode(errors="replace").strip()
            debug.log(f"{command} at {self.address}:\n{printed}")
            cause = printed.rpartition("\n")[2]
            raise OSError(f"{self.address}: {(fed.done() and fed.exception()) or cause or f'exit code {exit_code}'}")


class HostOutput(RemoteOutput):
    """At `ssh://HOST/PATH`."""

    def __init__(self, address: str, python: RunPython) -> None:
        folder = "/" + address.split("/", 3)[3].rstrip("/")
        super().__init__(address, folder, python, posixpath.dirname(folder))

    def copy_from(self, source: Output, names: Mapping[str, str]) -> None:
        if isinstance(source, HostOutput) and source.address.split("/")[2] == self.address.split("/")[2]:
            self._run("copy", {ours: f"{source._folder}/{theirs}" for ours, theirs in names.items()}, io.BytesIO())
        else:
            super().copy_from(source, names)
