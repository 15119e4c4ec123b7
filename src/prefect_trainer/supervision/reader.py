"""Threads that follow the nodes' output, through dropped connections, and the poll that they share."""

from __future__ import annotations

import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from prefect_trainer.engines.base import AnyEngine, NodeState
from prefect_trainer.local.debug import ignoring, log_ignored
from prefect_trainer.spec.errors import EngineError, EngineUnavailable
from prefect_trainer.state.records import Handle
from prefect_trainer.supervision.monitor import EngineAway, Event, Heard, Polled, Unreachable, Unreadable
from prefect_trainer.supervision.stream import Cursor, Item, joined

_CLOCK_SLACK = 2  # the engine stamps a line a little after the node does, and `since` is in whole seconds

LOOK_EVERY = 3
REFUSAL_TIMEOUT = 2  # before an output is called unreadable
OUTAGE_TIMEOUT = 60
News = queue.Queue[Event | BaseException]


def gathered(batch: list[Event | BaseException]) -> Iterator[Event | BaseException]:
    """Merge a batch into fewer events, by joining each node's output between other events.

    An engine hands a log over line by line, and each event costs a write to disk.
    """
    heard: dict[str, list[Item]] = {}
    for news in [*batch, None]:
        if isinstance(news, Heard):
            heard.setdefault(news.node, []).extend(news.items)
            continue
        yield from (Heard(node, joined(items)) for node, items in heard.items())
        heard = {}
        if news is not None:
            yield news


class Poller:
    """Polls the engine for the nodes' states, on behalf of all readers.

    One poll answers every reader that has asked by then, so it costs the same for 2 nodes as for 200.
    """

    def __init__(self, engine: AnyEngine, handle: Handle) -> None:
        self._engine, self._handle = engine, handle
        self._lock = threading.Lock()
        self._answer: dict[str, NodeState] | EngineError = {}
        self._began = self._next = 0.0
        self.hosts: dict[str, str] = {}  # by node, where the engine has said

    def states(self) -> dict[str, NodeState]:
        asked = time.monotonic()
        with self._lock:
            if self._began < asked:
                time.sleep(max(self._next - time.monotonic(), 0))
                self._poll()
            if isinstance(self._answer, EngineError):
                raise self._answer.with_traceback(None)
            return self._answer

    def _poll(self) -> None:
        self._began = time.monotonic()
        try:
            self._answer = self._engine.poll(self._handle)
            self.hosts = self.hosts | {name: state.host for name, state in self._answer.items() if state.host}
        except EngineError as error:
            self._answer = error
        took = time.monotonic() - self._began  # a large job, or a busy engine, is asked less often
        self._next = time.monotonic() + min(max(self._engine.poll_interval, 2 * took), 5)


class _ReaderThread(threading.Thread, ABC):
    def __init__(self, name: str, poller: Poller, news: News) -> None:
        super().__init__(daemon=True, name=name)
        self._poller, self._news = poller, news
        self.closed = threading.Event()

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            self._tell(error)

    @abstractmethod
    def _work(self) -> None: ...

    def _tell(self, news: Event | BaseException) -> None:
        while not self.closed.is_set():
            with ignoring(queue.Full):
                return self._news.put(news, timeout=0.5)


class HostPoller(_ReaderThread):
    """Asks which machines are unreachable. A reader of one of them would only hang."""

    def _work(self) -> None:
        while not self.closed.wait(LOOK_EVERY):
            try:
                states = self._poller.states()
            except EngineError:
                log_ignored()
                states = {}
            self._tell(Unreachable(frozenset(name for name, state in states.items() if state.is_unreachable)))


class Reader(_ReaderThread):
    def __init__(
        self, engine: AnyEngine, handle: Handle, node: str, cursor: Cursor, poller: Poller, news: News
    ) -> None:
        super().__init__(f"follow {handle.job} {node}", poller, news)
        self._engine, self._handle, self._node, self._cursor = engine, handle, node, cursor
        self._failing_since: float | None = None  # while its state can be read, and its output cannot

    def _work(self) -> None:
        phase, pause = None, 0.02
        while not self.closed.is_set():
            position, error = self._cursor.position, self._read()
            if self._cursor.has_ended:
                return
            try:
                state = self._poller.states().get(self._node)
            except EngineError as away:
                self._tell(EngineAway(str(away)))
                self._failing_since = self._failing_since and time.monotonic()
                self.closed.wait(0.5)
                continue
            before, phase = phase, state and state.phase
            may_yet_be_read = self._note(error if phase in ("running", "exited") else None)
            if phase == "exited" and (before != phase or may_yet_be_read):
                self.closed.wait(0.5 if error else 0)
                continue  # read once more: the stream may have dropped before the node's final output
            self._tell(Polled(self._node, state))
            if state is None or state.is_over:
                return
            is_news = phase != before and phase == "running"
            self.closed.wait(0.02 if is_news else pause)
            pause = 0.02 if is_news or position != self._cursor.position else min(pause * 2, 0.5)

    def _read(self) -> EngineError | None:
        cursor = self._cursor
        cursor.reopen()
        since = cursor.time - _CLOCK_SLACK if cursor.time else None
        try:
            for chunk in self._engine.follow(self._handle, self._node, since):
                if items := cursor.feed(chunk):
                    self._tell(Heard(self._node, items))
                self._note(None)
                if cursor.has_ended or self.closed.is_set():
                    break
        except EngineError as error:
            return error
        return None

    def _note(self, error: EngineError | None) -> bool:
        """Tell the monitor whether the output can be read. Return True for an error that may be transient."""
        if error is None:
            if self._failing_since:
                self._tell(Unreadable(self._node, None))
            self._failing_since = None
            return False
        self._failing_since = self._failing_since or time.monotonic()
        timeout = OUTAGE_TIMEOUT if isinstance(error, EngineUnavailable) else REFUSAL_TIMEOUT
        is_lasting = time.monotonic() - self._failing_since > timeout
        self._tell(Unreadable(self._node, str(error), is_lasting))
        return not is_lasting
