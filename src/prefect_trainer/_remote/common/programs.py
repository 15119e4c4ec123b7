"""Running a program that may take long, such as pip, while its lines are shown."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

LAST_LINES = 30


class Progress(Protocol):
    """The interface through which a slow step reports to whoever waits for it."""

    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def check(self) -> None:
        """Raises if the job was stopped or is out of time."""


def python_argv(python: str, code: str) -> list[str]:
    """Build a command that runs code as `python -P -c` would, which 3.10 lacks.

    A user's file, such as secrets.py, then shadows no module.
    """
    return [python, "-c", f"import sys; sys.path[:] = filter(None, sys.path)\n{code}"]


def run_program(
    argv: list[str], env: dict[str, str], progress: Progress, on_line: Callable[[str], None]
) -> tuple[int, list[str]]:
    """Run a program, and return its exit code and last lines. It is killed if `progress.check` raises."""
    lines: deque[str] = deque(maxlen=LAST_LINES)
    process = subprocess.Popen(
        argv,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )

    def read() -> None:
        with process:
            for line in process.stdout or ():
                lines.append(line.rstrip())
                on_line(lines[-1])

    reader = threading.Thread(target=read, daemon=True)
    try:
        reader.start()
        while reader.is_alive():
            progress.check()
            reader.join(0.2)
        return process.returncode, list(lines)
    finally:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
