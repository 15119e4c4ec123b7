"""Threads that follow the nodes' output, through dropped connections, and the poll that they share."""

from __future__ import annotations

import queue
import threading
import time
from contextlib import suppress

from prefect_trainer.engines.base import AnyEngine, NodeState
from prefect_trainer.spec.errors import EngineError
from prefect_trainer.storage.records import Handle
from prefect_trainer.supervision.monitor import EngineAway, Event, Heard, Polled
from prefect_trainer.supervision.stream import Cursor

_CLOCK_SLACK = 2  # the engine stamps a line a little after the node does, and `since` is in whole seconds

News = queue.Queue[Event | BaseException]


class Poller:
    """One poll answers every reader that has asked by then, so it costs the same for 2 nodes as for 200."""

    def __init__(self, engine: AnyEngine, handle: Handle) -> None:
        self._engine, self._handle = engine, handle
        self._lock = threading.Lock()
        self._answer: dict[str, NodeState] | EngineError = {}
        self._began = self._next = 0.0

    def state(self, node: str) -> NodeState | None:
        asked = time.monotonic()
        with self._lock:
            if self._began < asked:
                time.sleep(max(self._next - time.monotonic(), 0))
                self._poll()
            if isinstance(self._answer, EngineError):
                raise self._answer.with_traceback(None)
            return self._answer.get(node)

    def _poll(self) -> None:
        self._began = time.monotonic()
        try:
            self._answer = self._engine.poll(self._handle)
        except EngineError as error:
            self._answer = error
        took = time.monotonic() - self._began  # a large job, or a busy engine, is asked less often
        self._next = time.monotonic() + min(max(self._engine.poll_interval, 2 * took), 5)


class Reader(threading.Thread):
    def __init__(
        self, engine: AnyEngine, handle: Handle, node: str, cursor: Cursor, poller: Poller, news: News
    ) -> None:
        super().__init__(daemon=True, name=f"follow {handle.job} {node}")
        self._engine, self._handle, self._node = engine, handle, node
        self._cursor, self._poller, self._news = cursor, poller, news
        self.closed = threading.Event()

    def run(self) -> None:
        try:
            self._follow()
        except BaseException as error:
            self._tell(error)

    def _follow(self) -> None:
        phase, pause = None, 0.02
        while not self.closed.is_set():
            position = self._cursor.position
            with suppress(EngineError):  # the poll says what has become of the node
                self._read()
            if self._cursor.has_ended:
                return
            try:
                state = self._poller.state(self._node)
            except EngineError as error:
                self._tell(EngineAway(str(error)))
                self.closed.wait(0.5)
                continue
            before, phase = phase, state and state.phase
            if phase in ("running", "exited") and phase != before:
                pause = 0.02
                if phase == "exited":
                    continue  # read once more: the stream may have dropped before the node's last words
            self._tell(Polled(self._node, state))
            if state is None or state.is_over:
                return
            self.closed.wait(pause)
            pause = 0.02 if position != self._cursor.position else min(pause * 2, 0.5)

    def _read(self) -> None:
        cursor = self._cursor
        cursor.reopen()
        for chunk in self._engine.follow(self._handle, self._node, cursor.time - _CLOCK_SLACK if cursor.time else None):
            if items := cursor.feed(chunk):
                self._tell(Heard(self._node, items))
            if cursor.has_ended or self.closed.is_set():
                return

    def _tell(self, news: Event | BaseException) -> None:
        while not self.closed.is_set():
            with suppress(queue.Full):
                return self._news.put(news, timeout=0.5)
