"""Our end of a command that runs in a node."""

from __future__ import annotations

import os
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from prefect_trainer._remote.protocol.errors import TrainerError
from prefect_trainer.local.debug import ignoring


@dataclass(frozen=True)
class Console:
    """The local streams that a command in a node is connected to.

    `stdin` is a file descriptor. With `is_terminal`, the command gets a terminal of the same size.
    """

    stdin: int | None
    stdout: IO[bytes]
    stderr: IO[bytes]
    is_terminal: bool = False

    def write(self, channel: int, data: bytes) -> None:
        """Write the command's output to our stream. Engines number standard output 1, and standard error 2."""
        stream = self.stderr if channel == 2 else self.stdout
        stream.write(data)
        stream.flush()

    @contextmanager
    def attached(self, send: Callable[[bytes], object], resize: Callable[[os.terminal_size], object]) -> Iterator[None]:
        """Forward our input to `send` and, on a terminal, its size to `resize`.

        At the end of the input, `send` is called with no bytes.
        """
        if self.stdin is not None:
            threading.Thread(target=_forward, args=(self.stdin, send), daemon=True).start()
        if self.stdin is None or not self.is_terminal:
            yield
            return

        def tell_size(*_: object) -> None:
            with ignoring(OSError, TrainerError):  # the command may have ended
                resize(os.get_terminal_size(self.stdout.fileno()))

        modes, handler = termios.tcgetattr(self.stdin), signal.signal(signal.SIGWINCH, tell_size)
        try:
            tty.setraw(self.stdin, termios.TCSANOW)
            tell_size()
            yield
        finally:
            signal.signal(signal.SIGWINCH, handler)
            termios.tcsetattr(self.stdin, termios.TCSADRAIN, modes)


def _forward(source: int, send: Callable[[bytes], object]) -> None:
    with ignoring(OSError):  # the command has ended, or reads no more
        while data := os.read(source, 1 << 15):
            send(data)
        send(b"")
