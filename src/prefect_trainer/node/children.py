"""The processes that a supervisor starts: their output, and how they ended."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO

from prefect_trainer.node import machine
from prefect_trainer.node.loop import Loop
from prefect_trainer.node.protocol import Fault
from prefect_trainer.node.text import Lines

_F_SETPIPE_SZ = 1031
_PIPE_SIZE = 1 << 20


class Child:
    """A rank, or with `rank` None its launcher. Each has pipes of its own, so that lines never cut into each other."""

    def __init__(
        self,
        loop: Loop,
        rank: int | None,
        argv: list[str],
        env: dict[str, str],
        folder: str,
        on_output: Callable[[Child, str, list[str]], None],
    ) -> None:
        self.rank = rank
        self.status: int | None = None
        self.python_pid: int | None = None  # differs from pid under a wrapper
        self.error: tuple[str, str] | None = None  # message and traceback
        self.failed_at: float | None = None
        self.returned = False
        self.last_lines: deque[str] = deque(maxlen=20)
        self._loop, self._on_output = loop, on_output
        self._process = subprocess.Popen(
            argv,
            env=env,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._streams = {"stdout": Lines(), "stderr": Lines()}
        for name in self._streams:
            pipe = getattr(self._process, name)
            if sys.platform == "linux":
                with suppress(OSError):  # refused once the user's pipes are over their quota
                    fcntl.fcntl(pipe, _F_SETPIPE_SZ, _PIPE_SIZE)
            loop.watch(pipe, partial(self._read, name, pipe))

    def exited(self, wait_status: int) -> None:
        self.status = self._process.returncode = os.waitstatus_to_exitcode(wait_status)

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
        message, traceback = self.error or ("", "")
        status = 1 if self.status is None else self.status  # it raised, and was not given the time to exit
        killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL) or "Killed" in message or "SIGKILL" in message
        return {
            "rank": self.rank,
            "time": self.failed_at or time.time(),
            "status": status,
            "message": message,
            "traceback": traceback,
            "last_lines": list(self.last_lines),
            "out_of_memory": oom_killer_ran and killed,
        }

    def _read(self, name: str, pipe: IO[bytes]) -> None:
        data = os.read(pipe.fileno(), _PIPE_SIZE)
        if not data:
            self._loop.forget(pipe)
        self._on_output(self, name, self._streams[name].feed(data) if data else self._streams[name].close())


def kill_descendants() -> None:
    """Kill and reap all that is below this process, so that no GPU is still held when we say that we are done."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return
        for pid in machine.descendants():
            machine.send_signal(pid, signal.SIGKILL)
        time.sleep(0.005)
