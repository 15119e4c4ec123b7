"""Detecting a node that has stopped answering. A machine that loses power does not close its connections."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from prefect_trainer._remote.agent.loop import Connection, Loop

_BEAT = b"\n"
_DOUBT_AFTER = 4  # beats


class Heartbeat:
    """Hangs up on a connection that is silent for `timeout`. `on_doubt` is told whether any has missed a few beats.

    Beats go from a thread, so that a node whose loop waits for its disk or its engine's log still answers. Silence is
    counted on the loop, and only while that runs, so a node that was itself held up blames no one.
    """

    def __init__(self, loop: Loop, timeout: float, on_doubt: Callable[[bool], None] = lambda _: None) -> None:
        self._loop, self._timeout, self._on_doubt = loop, timeout, on_doubt
        self._interval = min(timeout / 10, 1)
        self._connections: set[Connection] = set()
        self._counted_at = time.monotonic()
        threading.Thread(target=self._beat, daemon=True).start()
        loop.within(self._interval, self._count)

    def add(self, connection: Connection) -> None:
        self._connections.add(connection)

    def remove(self, connection: Connection) -> bool:
        """Stop watching a connection. Return whether it was silent for too long."""
        self._connections.discard(connection)
        return connection.silent_for >= self._timeout

    def _beat(self) -> None:
        while not self._loop.has_ended.wait(self._interval):
            for connection in self._connections.copy():
                connection.send(_BEAT)

    def _count(self) -> None:
        now = time.monotonic()
        listened, self._counted_at = min(now - self._counted_at, 2 * self._interval), now
        for connection in self._connections:
            connection.silent_for += listened
            if connection.silent_for >= self._timeout:
                connection.hang_up()
        self._on_doubt(any(each.silent_for > _DOUBT_AFTER * self._interval for each in self._connections))
        self._loop.within(self._interval, self._count)
