"""The agent's end of `preload`: starting the process that ranks are forked from, and asking it for a fork."""

from __future__ import annotations

import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import field
from typing import IO, Any

from prefect_trainer._remote.agent.loop import Loop
from prefect_trainer._remote.protocol.data import data

_START = f"exec(__import__('importlib').import_module('{__package__}.server').serve())"
_BRINGS = {"torch": ["torch._dynamo"]}  # what its first optimizer would import
FORK_TIMEOUT = 60


@data
class Started:
    pid: int
    stdout: IO[bytes]
    stderr: IO[bytes]


@data
class Preloader:
    """A handle on the preloading process. It is plain data, so that it passes to the agent of the next attempt."""

    pid: int
    descriptor: int
    is_ready: bool = False
    obstacle: str = ""
    read: dict[str, list[str | None]] = field(default_factory=dict)  # variables that the imports read: before, after

    @classmethod
    def start(cls, modules: list[str], env: dict[str, str], folder: str, first_path: str) -> Preloader:
        ours, theirs = socket.socketpair()
        order = json.dumps([[each for module in modules for each in (module, *_BRINGS.get(module, ()))], first_path])
        with theirs, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), order],
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        process.returncode = 0  # the agent reaps all of its children by itself
        return cls(process.pid, ours.detach())

    def when_ready(self, loop: Loop, then: Callable[[], None]) -> None:
        def hear() -> None:
            loop.forget(self.descriptor)
            answer = self._answer() or {"obstacle": "the process that imports them has died", "read": {}}
            self.is_ready, self.obstacle, self.read = True, answer["obstacle"], answer["read"]
            then()

        then() if self.is_ready else loop.watch(self.descriptor, hear)

    def objection(self, env: dict[str, str]) -> str:
        """Return why a rank with these variables must start cold, or an empty string if it can be forked."""
        differing = [name for name, values in self.read.items() if env.get(name) not in values]
        if self.obstacle or not differing:
            return self.obstacle
        return f"importing them reads {differing[0]}, which is not known until a rank starts"

    def fork(self, argv: list[str], env: dict[str, str], folder: str) -> Started | None:
        """Ask the preloading process to fork a command. Return None if that process has died."""
        request, pipes, answer = (
            json.dumps({"argv": argv, "env": env, "folder": folder}).encode(),
            (os.pipe(), os.pipe()),
            None,
        )
        with suppress(OSError), self._line() as line:
            socket.send_fds(line, [b"%8d" % len(request)], [writer for _, writer in pipes])
            line.sendall(request)
            answer = self._answer()
        for _, writer in pipes:
            os.close(writer)
        stdout, stderr = (open(reader, "rb", buffering=0) for reader, _ in pipes)  # noqa: SIM115
        if not answer:
            self.obstacle = "the process that has imported them has died"
            return None
        return Started(answer["pid"], stdout, stderr)

    def _line(self) -> socket.socket:
        return socket.socket(fileno=os.dup(self.descriptor))

    def _answer(self) -> dict[str, Any] | None:
        with suppress(OSError, ValueError), self._line() as line, line.makefile("rb") as lines:
            if select.select([line], [], [], FORK_TIMEOUT)[0]:
                return dict(json.loads(lines.readline()))
        return None
