"""Watches one attempt until every node has ended.

The nodes enforce deadline, grace period and stall time-out themselves. The monitor steps in only where they cannot,
a little later: a node may be frozen, or may never have started.
"""

from __future__ import annotations

import logging
import queue
import time
from collections.abc import Callable
from contextlib import suppress

from prefect_trainer.engines.base import Engine, NodeState
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import EngineError
from prefect_trainer.spec.units import seconds
from prefect_trainer.supervision.journal import Journal
from prefect_trainer.supervision.observer import Observer
from prefect_trainer.supervision.reader import Frames, News, Reader, Silence
from prefect_trainer.supervision.state import NodeEnd, NodeProgress, WatchState

TICK = 0.25
TIME_TO_FOLLOW = 3  # for a failed node's peers to end by themselves
SLACK = 8  # beyond a limit that the nodes enforce
TIME_TO_DIE = 15  # for killed nodes to be seen gone


class Monitor:
    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        attempt: int,
        state: WatchState,
        journal: Journal,
        observer: Observer,
        save: Callable[[], None],
        stop_requested: Callable[[], bool],
    ) -> None:
        self._engine, self._plan, self._attempt, self._state = engine, plan, attempt, state
        self._journal, self._observer, self._save, self._stop_requested = journal, observer, save, stop_requested
        self._news: queue.Queue[News] = queue.Queue(32)  # bounded, so that a flood of output waits in the engine
        self._grace = seconds(plan.job.grace_period)
        self._waiting: dict[str, NodeState] = {}
        self._began = self._heard = self._ticked = time.monotonic()
        self._kill_at: float | None = None
        self._killed_at: float | None = None
        self._asked_at = self._warned_at = float("-inf")
        self._unsaved = False

    def run(self, patience: float | None = None) -> bool:
        """False if the nodes still run after `patience` seconds."""
        nodes = self._state.nodes
        readers = [
            Reader(self._engine, self._plan.id, self._attempt, name, progress, self._news)
            for name, progress in nodes.items()
            if not progress.end
        ]
        try:
            for reader in readers:
                reader.start()
            self._tick()
            while not all(progress.end for progress in nodes.values()):
                if patience is not None and time.monotonic() - self._began > patience:
                    self._save()
                    return False
                with suppress(queue.Empty):
                    self._take(*self._news.get(timeout=TICK))
                if time.monotonic() - self._ticked >= TICK:
                    self._tick()
        finally:
            for reader in readers:
                reader.closed.set()
        if all(progress.end and progress.end.outcome == "succeeded" for progress in nodes.values()):
            self._journal.warn_of_half_entered_checkpoints(finished=True)
        return True

    def _take(self, node: str, news: Frames | Silence | BaseException) -> None:
        progress = self._state.nodes[node]
        if isinstance(news, EngineError):
            self._heard = time.monotonic()  # the nodes may be talking, unheard
            if time.monotonic() - self._warned_at > 60:
                self._warned_at = time.monotonic()
                self._observer.note(logging.WARNING, f"{news}. The job is left running; trying again.")
            return
        if isinstance(news, BaseException):
            raise news
        self._waiting.pop(node, None)
        if isinstance(news, Frames):
            self._heard, self._unsaved = time.monotonic(), True
            for number, item in news.items:
                self._journal.frame(node, number, item) if number else self._journal.stray(node, item)
        elif news.state is None:
            progress.end = NodeEnd(reason="it was removed")
        elif news.state.phase in ("exited", "broken"):
            state, broken = news.state, news.state.phase == "broken"
            progress.end = NodeEnd(
                exit_code=state.exit_code, out_of_memory=state.out_of_memory, never_started=broken, reason=state.reason
            )
        elif news.state.phase != "running":
            self._waiting[node] = news.state

    def _tick(self) -> None:
        now, state = time.monotonic(), self._state
        elapsed, self._ticked = now - self._ticked, now
        self._note_waiting(elapsed)
        self._observer.tick()
        self._journal.warn_of_half_entered_checkpoints(finished=False)
        live = [progress for progress in state.nodes.values() if not progress.end]
        stop = self._stop_requested()
        # Asked until they answer: a container's first process ignores signals until it has set its handlers.
        if stop and now - self._asked_at > 1 and not all(progress.stopping for progress in live):
            self._asked_at = now
            with suppress(EngineError):
                self._engine.ask_to_stop(self._plan.id)
        if (delay := self._time_to_end(stop)) is not None:
            self._kill_at = min(self._kill_at or now + delay, now + delay)
        if self._kill_at is not None and now >= self._kill_at:
            self._kill()
        if self._unsaved:
            self._unsaved = False
            self._save()

    def _note_waiting(self, elapsed: float) -> None:
        state = self._state
        queued = any(node.phase == "queued" for node in self._waiting.values())
        if queued:
            self._began += elapsed
            state.deadline = state.deadline and state.deadline + elapsed
        reasons = sorted({node.reason for node in self._waiting.values()} - {""})
        waiting_for = "; ".join(reasons[:3])
        if waiting_for and waiting_for != state.waiting_for:
            self._observer.note(logging.INFO, f"Waiting: {waiting_for}")
        self._unsaved |= queued != state.queued
        state.queued, state.waiting_for = queued, waiting_for or state.waiting_for

    def _time_to_end(self, stop: bool) -> float | None:
        """How much longer the nodes may take, now that they have a reason to end."""
        state, job, now = self._state, self._plan.job, time.monotonic()
        if stop and self._waiting:
            return 0
        if stop or any(progress.stopping for progress in self._workers()):
            return self._grace + SLACK
        if any(progress.end and progress.end.outcome != "succeeded" for progress in state.nodes.values()):
            return TIME_TO_FOLLOW if state.started else 0.5
        if state.deadline and time.time() > state.deadline + (SLACK if state.started else 0):
            state.verdict = "timeout"
            return self._grace if state.started else 0
        if not state.started and now - self._began > seconds(job.start_timeout) + (0 if self._waiting else SLACK):
            state.verdict = "setup"
            return 0
        # A redrawn progress bar is heard only once a minute.
        if state.started and job.stall_timeout and now - self._heard > seconds(job.stall_timeout) * 1.1 + SLACK + 60:
            state.verdict = "stalled"
            return 0
        return None

    def _workers(self) -> list[NodeProgress]:
        names = (name for group in self._plan.groups if not group.service for name in group.node_names())
        return [self._state.nodes[name] for name in names]

    def _kill(self) -> None:
        nodes = self._state.nodes
        if self._killed_at is None:
            try:
                states = self._engine.nodes(self._plan.id, self._attempt)
                for name, state in states.items():
                    nodes[name].killed |= state.phase not in ("exited", "broken")
                self._engine.kill(self._plan.id)
            except EngineError:
                if not self._stop_requested():
                    return  # tried again at the next tick
                raise
            self._killed_at = time.monotonic()
        for name, progress in nodes.items():
            gave_up = time.monotonic() - max(self._killed_at, self._heard) > TIME_TO_DIE
            if not progress.end and (gave_up or name in self._waiting):
                progress.killed, progress.end = True, NodeEnd()
