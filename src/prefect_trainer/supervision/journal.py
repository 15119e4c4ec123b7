"""Writes down what nodes say, in log files and metrics, and passes it on to the observer."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable
from typing import Any

from prefect_trainer.node import frames
from prefect_trainer.storage import history, logs
from prefect_trainer.storage.records import Record
from prefect_trainer.supervision.account import Announcement, Entry, Lines
from prefect_trainer.supervision.observer import Observer

Announce = Callable[[str, str, dict[str, Any]], None]
Mask = Callable[[str], str]


class Journal:
    def __init__(self, record: Record, observer: Observer, announce: Announce, mask: Mask) -> None:
        self._folder, self._attempt, self._state = record.folder, len(record.attempts), record.watch
        self._observer, self._announce, self._mask = observer, announce, mask

    def write(self, entry: Entry) -> None:
        match entry:
            case Lines():
                self._log(entry)
            case Announcement(verb, message, details):
                self._announce(verb, message, details)
            case frames.Notice(text):
                self._observer.note(logging.WARNING, text)
            case frames.Reports(reports):
                lines = "".join(json.dumps(vars(report)) + "\n" for report in reports).encode()
                self._state.metrics_size = logs.append_at(
                    self._folder / history.METRICS, self._state.metrics_size, lines
                )
                self._observer.reports(reports)

    def _log(self, lines: Lines) -> None:
        progress, text = self._state.nodes[lines.node], lines.log.text
        if lines.time is None:
            text = self._mask(text)
            progress.last_unframed = [*progress.last_unframed[-19:], text[:2000]]
        source = logs.source_name(lines.node, lines.log.rank)
        data = logs.format_lines(lines.time or time.time(), source, lines.log.stream, text)
        progress.log_size = logs.append_at(
            logs.log_path(self._folder, self._attempt, lines.node), progress.log_size, data
        )
        self._observer.output(source, text)
