"""Writes down what nodes say: log files, metrics, checkpoints and how each node ended."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect_trainer.node import checkpoints
from prefect_trainer.supervision import logs
from prefect_trainer.supervision.observer import Observer
from prefect_trainer.supervision.state import NodeEnd, WatchState

METRICS = "metrics.jsonl"
_TIME_TO_ENTER = 60

Announce = Callable[[str, str, dict[str, Any]], None]
Mask = Callable[[str], str]


class Journal:
    def __init__(
        self, folder: Path, attempt: int, state: WatchState, observer: Observer, announce: Announce, mask: Mask
    ) -> None:
        self._folder, self._attempt, self._state = folder, attempt, state
        self._observer, self._announce, self._mask = observer, announce, mask
        self._saving: dict[str, tuple[float, int, set[int]]] = {}  # since when, writers, the ranks that entered
        self._saved: set[str] = set()

    def stray(self, node: str, line: str) -> None:
        """A line that no supervisor has masked, such as one from the image's entry point."""
        progress, line = self._state.nodes[node], self._mask(line)
        progress.strays += 1
        progress.last_strays = [*progress.last_strays[-19:], line[:2000]]
        self._log(node, time.time(), None, "stderr", line)

    def frame(self, node: str, number: int, frame: dict[str, Any]) -> None:
        state, progress, kind = self._state, self._state.nodes[node], frame["kind"]
        if lost := number - progress.frame - 1:
            self._log(node, frame["time"], None, "stderr", f"({lost} messages are missing: the engine rotated its log)")
        progress.frame, progress.strays, progress.time = number, 0, frame["time"]
        if kind == "log":
            self._log(node, frame["time"], frame["rank"], frame["stream"], frame["text"])
        elif kind == "reports":
            self._reports(frame["reports"])
        elif kind == "hello":
            state.resumed_from = _checkpoint_name(frame["checkpoint"])
            state.checkpoint = state.checkpoint or state.resumed_from
        elif kind == "started" and not state.started:
            state.started = True
            resumed = f", from the checkpoint {state.resumed_from}" if state.resumed_from else ""
            self._announce("started", f"Attempt {self._attempt} started{resumed}", {"nodes": len(state.nodes)})
        elif kind == "saving" and frame["name"] not in self._saved:
            self._saving.setdefault(frame["name"], (time.monotonic(), frame["writers"], set()))[2].add(frame["rank"])
        elif kind == "saved" and _checkpoint_name(frame["name"]) and frame["name"] not in self._saved:
            self._saved.add(frame["name"])
            self._saving.pop(frame["name"], None)
            state.checkpoint = frame["name"]
            self._announce("checkpointed", f"Checkpoint at step {frame['step']}", {"step": frame["step"]})
        elif kind == "stopping":
            progress.stopping = True
        elif kind == "exit":
            progress.end = NodeEnd(said=frame)
            state.metrics |= frame["metrics"]
            state.checkpoint = _checkpoint_name(frame["checkpoint"]) or state.checkpoint

    def warn_of_half_entered_checkpoints(self, finished: bool) -> None:
        for name, (since, writers, ranks) in list(self._saving.items()):
            if len(ranks) < writers and (finished or time.monotonic() - since > _TIME_TO_ENTER):
                del self._saving[name]
                self._observer.note(
                    logging.WARNING,
                    f"Only {len(ranks)} of {writers} ranks entered the checkpoint {name}, so it cannot be resumed "
                    "from. Enter node.checkpoint on every rank, or pass writers=1.",
                )

    def _log(self, node: str, when: float, rank: int | None, stream: str, text: str) -> None:
        progress, source = self._state.nodes[node], logs.source_name(node, rank)
        path = logs.log_path(self._folder, self._attempt, node)
        progress.log_size = logs.append_at(path, progress.log_size, logs.format_lines(when, source, stream, text))
        self._observer.output(source, text)

    def _reports(self, reports: list[dict[str, Any]]) -> None:
        lines = "".join(json.dumps({"attempt": self._attempt, **report}) + "\n" for report in reports)
        self._state.metrics_size = logs.append_at(self._folder / METRICS, self._state.metrics_size, lines.encode())
        for report in reports:
            if report["rank"] == 0:
                self._state.metrics.update(report["metrics"])
        self._observer.reports(reports)


def _checkpoint_name(name: object) -> str | None:
    """What a node sends is never trusted as a path."""
    return name if isinstance(name, str) and checkpoints.NAME.fullmatch(name) else None
