"""Follows one node's output on a thread, through dropped connections, with no line lost or repeated."""

from __future__ import annotations

import queue
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prefect_trainer.engines.base import Engine, NodeState
from prefect_trainer.node.protocol import read_frame
from prefect_trainer.spec.errors import EngineError
from prefect_trainer.supervision.state import NodeProgress

_CLOCK_SLACK = 2  # the engine stamps a line a little after the node does, and `since` is in whole seconds


@dataclass
class Frames:
    """Each item has its number and is a frame, or has none and is a stray line."""

    items: list[tuple[int | None, Any]]


@dataclass
class Silence:
    """The stream ended with no last frame. `state` is None for a node that no longer exists."""

    state: NodeState | None


News = tuple[str, Frames | Silence | BaseException]


class Reader(threading.Thread):
    def __init__(
        self, engine: Engine, job_id: str, attempt: int, node: str, start: NodeProgress, news: queue.Queue[News]
    ) -> None:
        super().__init__(daemon=True, name=f"follow {job_id} {node}")
        self._engine, self._job_id, self._attempt, self._node, self._news = engine, job_id, attempt, node, news
        self._position = (start.frame, start.strays)
        self._time = start.time
        self.closed = threading.Event()

    def run(self) -> None:
        try:
            self._follow()
        except BaseException as error:
            self._tell(error)

    def _follow(self) -> None:
        ended, pause = False, 0.02
        while not self.closed.is_set():
            position, fault = self._position, None
            try:
                if self._read():
                    return
            except EngineError as error:
                fault = error
            try:
                state = self._engine.nodes(self._job_id, self._attempt).get(self._node)
            except EngineError as error:
                self._tell(error)
                self.closed.wait(0.5)
                continue
            if state and state.phase == "exited" and not ended:
                ended = True  # read once more: the stream may have dropped before the node's last words
                continue
            self._tell(Silence(state))
            if state is None or state.phase in ("exited", "broken"):
                return
            pause = 0.02 if position != self._position and not fault else min(pause * 2, 0.5)
            self.closed.wait(pause)

    def _read(self) -> bool:
        """True once the node's last frame has come."""
        since = self._time and self._time - _CLOCK_SLACK
        here, partial = (0, 0), bytearray()
        for chunk in self._engine.follow(self._job_id, self._attempt, self._node, since):
            if self.closed.is_set():
                return True
            partial += chunk
            if b"\n" not in chunk:
                continue
            *lines, partial = partial.split(b"\n")
            items: list[tuple[int | None, Any]] = []
            for line in lines:
                number, item = read_frame(bytes(line)) or (None, line.decode(errors="replace").rstrip("\r"))
                here = (here[0], here[1] + 1) if number is None else (number, 0)
                if here > self._position:
                    self._position = here
                    items.append((number, item))
                    self._time = item["time"] if isinstance(item, dict) else self._time
            if items:
                self._tell(Frames(items))
            if any(number and item["kind"] == "exit" for number, item in items):
                return True
        return False

    def _tell(self, news: Frames | Silence | BaseException) -> None:
        while not self.closed.is_set():
            with suppress(queue.Full):
                return self._news.put((self._node, news), timeout=0.5)
