"""What a job has left in its record's folder: logs, events and metrics."""

from __future__ import annotations

import heapq
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from prefect_trainer.node.frames import Report
from prefect_trainer.spec.result import Event, LogLine
from prefect_trainer.storage.logs import read_lines

EVENTS = "events.jsonl"
METRICS = "metrics.jsonl"


def log_lines(folder: Path, offsets: dict[Path, int], attempt: int | None, node: str | None) -> Iterator[LogLine]:
    """What is new past `offsets`, attempt by attempt, with the nodes merged by time."""
    attempts = {int(path.name.removeprefix("attempt-")): path for path in folder.glob("logs/attempt-*")}
    for number in sorted(attempts):
        if attempt in (None, number):
            paths = [path for path in sorted(attempts[number].glob("*.log")) if node in (None, path.stem)]
            yield from heapq.merge(*(read_lines(path, offsets) for path in paths), key=lambda line: line.time)


def followed(read: Callable[[], Iterator[LogLine]], has_ended: Callable[[], bool]) -> Iterator[LogLine]:
    while not has_ended():
        yield from read()
        time.sleep(0.1)
    yield from read()


def add_event(folder: Path, event: Event) -> None:
    with (folder / EVENTS).open("a", encoding="utf-8") as file:
        file.write(event.model_dump_json() + "\n")


def events(folder: Path) -> list[Event]:
    return [Event(**item) for item in _json_lines(folder / EVENTS)]


def reports(folder: Path) -> Iterator[Report]:
    return (Report(**item) for item in _json_lines(folder / METRICS))


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))
