"""Follows one attempt until every node has ended: it feeds the monitor, and carries out its actions."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable
from contextlib import suppress

from prefect_trainer.engines.base import AnyEngine
from prefect_trainer.spec.errors import EngineError
from prefect_trainer.storage.records import Handle, Record
from prefect_trainer.supervision.journal import Journal
from prefect_trainer.supervision.monitor import Do, EngineAway, Event, Heard, Killed, Monitor, Note, Phase, Tick
from prefect_trainer.supervision.observer import Observer
from prefect_trainer.supervision.reader import News, Poller, Reader
from prefect_trainer.supervision.stream import Cursor

TICK = 0.25


class Follower:
    def __init__(
        self,
        engine: AnyEngine,
        record: Record,
        handle: Handle,
        journal: Journal,
        observer: Observer,
        stop_requested: Callable[[], bool],
    ) -> None:
        self._engine, self._record, self._handle = engine, record, handle
        self._journal, self._observer, self._stop_requested = journal, observer, stop_requested
        self._monitor = Monitor(record.plan, len(record.attempts), record.watch, time.time())
        self._news: News = queue.Queue(32)  # bounded, so that a flood of output waits in the engine
        self._unsaved = False

    def run(self, patience: float | None = None) -> bool:
        """False if the nodes still run after `patience` seconds."""
        poller = Poller(self._engine, self._handle)
        readers = [
            Reader(self._engine, self._handle, name, Cursor(progress), poller, self._news)
            for name, progress in self._record.watch.nodes.items()
            if not progress.end
        ]
        began = next_tick = time.monotonic()
        try:
            for reader in readers:
                reader.start()
            while self._monitor.phase is not Phase.OVER:
                if patience is not None and time.monotonic() - began > patience:
                    self._record.save()
                    return False
                if time.monotonic() >= next_tick:
                    self._tick()
                    next_tick = time.monotonic() + TICK
                    continue
                with suppress(queue.Empty):
                    self._take(self._news.get(timeout=max(next_tick - time.monotonic(), 0)))
        finally:
            for reader in readers:
                reader.closed.set()
        return True

    def _take(self, news: Event | BaseException) -> None:
        if isinstance(news, BaseException):
            raise news
        self._unsaved |= isinstance(news, Heard)
        for action in self._monitor.step(news, time.time()):
            if action is Do.ASK_TO_STOP:
                with suppress(EngineError):  # they are asked again
                    self._engine.ask_to_stop(self._record.id)
            elif isinstance(action, Do):
                self._kill()
            elif isinstance(action, Note):
                self._observer.note(action.level, action.text)
            else:
                self._journal.write(action)

    def _tick(self) -> None:
        self._observer.tick()
        was_queued = self._record.watch.queued
        self._take(Tick(self._stop_requested(), backlog=self._news.full()))
        if self._unsaved or was_queued != self._record.watch.queued:
            self._unsaved = False
            self._record.save()

    def _kill(self) -> None:
        try:
            alive = [name for name, state in self._engine.poll(self._handle).items() if not state.is_over]
            self._engine.kill(self._record.id)
        except EngineError as error:
            if self._stop_requested():
                raise
            self._take(EngineAway(str(error)))  # it is tried again at the next tick
        else:
            self._take(Killed(alive))
