"""The agent's one thread: it waits on pipes, sockets and signals, and keeps timers."""

from __future__ import annotations

import json
import selectors
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prefect_trainer._remote.rank.channel import LONGEST_MESSAGE

Fields = dict[str, Any]
_BUFFER = memoryview(bytearray(1 << 18))  # a fresh one of this size would be mapped and unmapped for each read


class Loop:
    """An event loop. It is lighter to import than asyncio, which every node's start would pay for."""

    def __init__(self) -> None:
        self.has_ended = threading.Event()
        self._selector = selectors.DefaultSelector()
        self._signals: list[int] = []
        self._timers: dict[Callable[[], None], float] = {}
        self._soon: deque[Callable[[], None]] = deque()
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        self.watch(self._wakeup, lambda: self._wakeup.recv(4096))

    def watch(self, source: Any, on_readable: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def forget(self, source: Any) -> None:
        self._selector.unregister(source)

    def on_signal(self, number: int, action: Callable[[], None]) -> None:
        self._signals.append(number)
        signal.signal(number, lambda *_: self._soon.append(action))

    def soon(self, action: Callable[[], None]) -> None:
        """Schedule an action for the loop's next turn. Safe to call from another thread."""
        self._soon.append(action)
        with suppress(BlockingIOError):
            self._waker.send(b".")

    def within(self, delay: float, action: Callable[[], None]) -> None:
        """Run an action after a delay, unless it is already scheduled."""
        self._timers.setdefault(action, time.monotonic() + delay)

    def read_ready(self, timeout: float = 0) -> bool:
        ready = self._selector.select(timeout)
        for key, _ in ready:
            if self._selector.get_map().get(key.fd) is key:
                key.data()
        return bool(ready)

    def turn(self, until: float) -> None:
        """Wait for something to happen, at most until this monotonic time, and handle it."""
        wait = min([until, *self._timers.values()]) - time.monotonic()
        self.read_ready(0 if self._soon else max(0, min(wait, 3600)))
        while self._soon:
            self._soon.popleft()()
        for action, when in list(self._timers.items()):
            if when <= time.monotonic():
                del self._timers[action]
                action()

    def close(self) -> None:
        """Close all watched sources, and reset the loop's signal handlers. No other thread may still use the loop."""
        signal.set_wakeup_fd(-1)
        for number in self._signals:
            signal.signal(number, signal.SIG_DFL)
        watched: list[Any] = [key.fileobj for key in self._selector.get_map().values()]
        self._selector.close()
        for source in [self._waker, *watched]:
            source.close()


def encode(fields: Fields) -> bytes:
    return json.dumps(fields, default=vars).encode() + b"\n"


class Connection:
    """JSON lines over a socket."""

    def __init__(
        self,
        loop: Loop,
        peer: socket.socket,
        on_message: Callable[[Connection, Fields], None],
        on_close: Callable[[Connection], None] = lambda _: None,
    ) -> None:
        self.silent_for = 0.0  # others add to it, and each read resets it
        self._loop, self._socket, self._on_message, self._on_close = loop, peer, on_message, on_close
        self._partial = bytearray()
        self._sending = threading.Lock()
        loop.watch(peer, self._read)

    def send(self, line: bytes) -> None:
        """Send a line to the peer. Safe to call from another thread."""
        with self._sending, suppress(OSError):  # the reading side meets the same fault, and reports it
            self._socket.sendall(line)

    def send_aside(self, line: bytes) -> None:
        """Send a line from a new thread, for a peer that may not read it."""
        threading.Thread(target=self.send, args=(line,), daemon=True).start()

    def hang_up(self) -> None:
        """Shut the connection down, so that both ends find it closed."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        try:
            data = bytes(_BUFFER[: self._socket.recv_into(_BUFFER)])
        except OSError:
            data = b""
        self._partial += data
        if b"\n" in data:
            self.silent_for = 0
            *lines, self._partial = self._partial.split(b"\n")
            for line in filter(None, lines):
                self._take(line)
        if not data or len(self._partial) > LONGEST_MESSAGE:
            self._loop.forget(self._socket)
            self._socket.close()
            self._on_close(self)

    def _take(self, line: bytearray) -> None:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            return
        if isinstance(message, dict) and "kind" in message:
            self._on_message(self, message)
