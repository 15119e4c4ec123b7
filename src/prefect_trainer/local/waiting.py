"""Slow work that can still be stopped."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Protocol, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class Progress(Protocol):
    """How a slow step talks to whoever waits for it."""

    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def check(self) -> None:
        """Raises if the job was stopped or is out of time."""


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a thread that does not hold up the program's exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def patiently(work: Callable[[], T], progress: Progress) -> T:
    """Wait for work that may block. If the job is stopped meanwhile, the work is abandoned."""
    future = in_background(work)
    while not wait([future], timeout=0.2).done:
        progress.check()
    return future.result()


def in_parallel(work: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Nothing is still under way when this raises, so a roll-back sees all that was made."""
    pool = ThreadPoolExecutor(16)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def python_argv(python: str, code: str) -> list[str]:
    """As `python -P -c`, which 3.10 lacks: a file of the user's project, such as secrets.py, shadows no module."""
    return [python, "-c", f"import sys; sys.path[:] = filter(None, sys.path)\n{code}"]


def run_program(
    argv: list[str], env: dict[str, str], progress: Progress, on_line: Callable[[str], None]
) -> tuple[int, list[str]]:
    """The exit code and the last lines."""
    lines: deque[str] = deque(maxlen=30)
    process = subprocess.Popen(
        argv,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )

    def read() -> int:
        with process:
            for line in process.stdout or ():
                lines.append(line.rstrip())
                on_line(lines[-1])
        return process.returncode

    try:
        return patiently(read, progress), list(lines)
    finally:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
