"""The processes that an agent starts: their output, and how they ended."""

from __future__ import annotations

import fcntl
import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from prefect_trainer._remote.agent.loop import Loop
from prefect_trainer._remote.agent.preload.client import Started
from prefect_trainer._remote.common import machine
from prefect_trainer._remote.common.text import Lines
from prefect_trainer._remote.protocol.frames import Fault

_F_SETPIPE_SZ = 1031
_PIPE_SIZE = 1 << 20


class Child:
    """One process that the agent has started: a rank, or with `rank` None the launcher's helper.

    Each has its own pipes, so that lines never mix.
    """

    def __init__(
        self,
        loop: Loop,
        rank: int | None,
        argv: list[str],
        env: dict[str, str],
        folder: str | Path,
        on_output: Callable[[Child, str, list[str]], None],
        forked: Started | None = None,
    ) -> None:
        self.rank = rank
        self.status: int | None = None
        self.python_pid: int | None = None  # differs from pid under a wrapper
        self.error: tuple[str, str] | None = None  # message and traceback
        self.failed_at: float | None = None
        self.meant_status = 1  # what it would have exited with, had it not been killed on its way out
        self.has_torch = False
        self.places: set[int] = set()  # its processes' ranks in torch groups of more than one
        self.returned = False
        self.value: Any = None
        self.full_disk = ""
        self.last_lines: deque[str] = deque(maxlen=20)
        self._loop, self._on_output, self._output_folder = loop, on_output, env["TRAINER_OUTPUT_DIR"]
        self._process: Any = forked or subprocess.Popen(
            argv,
            env=env,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.pid: int = self._process.pid
        self._streams = {"stdout": Lines(), "stderr": Lines()}
        for name in self._streams:
            pipe = getattr(self._process, name)
            if sys.platform == "linux":
                with suppress(OSError):  # refused once the user's pipes are over their quota
                    fcntl.fcntl(pipe, _F_SETPIPE_SZ, _PIPE_SIZE)
            loop.watch(pipe, partial(self._read, name, pipe))

    def exited(self, wait_status: int, by_us: bool) -> None:
        """Record the process's exit status. `by_us` says that we asked it to end, or killed it."""
        self.status = self._process.returncode = os.waitstatus_to_exitcode(wait_status)
        aborted = self.status == -signal.SIGABRT  # as Gloo and JAX sometimes do while the interpreter shuts down
        if self.failed_at and (aborted or (by_us and self.status == -signal.SIGKILL)):
            self.status = self.meant_status  # it had raised before that
        elif self.returned and aborted:
            self.status = 0  # the work was done
        if self.status and not by_us:
            self.mark_failed()

    def mark_failed(self) -> None:
        self.failed_at = self.failed_at or time.time()
        self.full_disk = self.full_disk or machine.full_disk(self._output_folder)

    def show_redrawn_lines(self) -> None:
        for name, lines in self._streams.items():
            if due := lines.due():
                self._on_output(self, name, due)

    def flush(self) -> None:
        for name, lines in self._streams.items():
            self._on_output(self, name, lines.close())

    def kill(self) -> None:
        machine.send_signal(-self.pid, signal.SIGKILL)

    def fault(self, oom_killer_ran: bool) -> Fault:
        status = self.meant_status if self.status is None else self.status  # it was not given the time to exit
        message, traceback = self.error or (self._printed_exception() if status > 0 else "", "")
        killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL) or "Killed" in message or "SIGKILL" in message
        when, last_lines = self.failed_at or time.time(), list(self.last_lines)
        return Fault(self.rank, when, status, message, traceback, last_lines, oom_killer_ran and killed, self.full_disk)

    def _printed_exception(self) -> str:
        """Return the exception that the process printed last, for one that exited in a way that we cannot see."""
        lines = [line for line in self.last_lines if line.strip()]
        is_traceback = len(lines) > 1 and lines[-2].startswith(("  ", "╰"))
        return lines[-1] if is_traceback and re.match(r"[\w.]+(Error|Exception)(:|$)", lines[-1]) else ""

    def _read(self, name: str, pipe: IO[bytes]) -> None:
        data = os.read(pipe.fileno(), _PIPE_SIZE)
        if not data:
            self._loop.forget(pipe)
        self._on_output(self, name, self._streams[name].feed(data) if data else self._streams[name].close())


def kill_descendants(but: int | None = None) -> bool:
    """Kill and reap all descendants, so that no GPU is still held when we say that we are done.

    Return False if some would not die.
    """
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return True
        others = [pid for pid in machine.descendants(with_zombies=True) if pid != but]
        if but and not others:
            return True
        for pid in others:
            machine.send_signal(pid, signal.SIGKILL)
        time.sleep(0.005)
    return False
