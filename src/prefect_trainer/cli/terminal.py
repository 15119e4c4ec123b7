"""Shows a running job: its lines as they come and, on a terminal, a progress bar below them."""

from __future__ import annotations

import logging
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from prefect_trainer._remote.protocol.frames import Report
from prefect_trainer._remote.protocol.log_lines import labelled
from prefect_trainer.local.debug import ignoring
from prefect_trainer.reporting.figures import metrics_text, time_taken, value_text
from prefect_trainer.reporting.pace import Pace
from prefect_trainer.spec.result import ENDED, Event, Failure, JobResult
from prefect_trainer.supervision.observer import Observer

PLAIN_PROGRESS_EVERY = 30


class Terminal(Observer):
    """An observer that prints the job's lines to `lines`, and our own to standard error."""

    def __init__(self, lines: IO[str]) -> None:
        super().__init__()
        self._lines, self._errors = lines, sys.stderr
        self._console = Console(file=self._errors, highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._pace, self._said, self._said_at = Pace(), "", time.monotonic()
        self._recent: deque[str] = deque(maxlen=50)

    @contextmanager
    def showing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._hide_bar()

    def note(self, level: int, text: str) -> None:
        self._tell(text, "yellow" if level >= logging.WARNING else "dim")

    def output(self, source: str, text: str) -> None:
        self._recent.append(text[-4000:])
        lines = labelled(f"[{source}] ", text)
        with ignoring(OSError):  # a closed pipe or terminal is no reason to end the job
            if self._live and self._lines.isatty():
                self._console.print(Text.from_ansi(lines))
            else:
                print(lines, file=self._lines, flush=True)

    def reports(self, reports: list[Report]) -> None:
        self._pace.take(reports)

    def event(self, event: Event) -> None:
        if event.verb == "retried" or event.verb in ENDED:
            self._hide_bar()
            self._pace = Pace()
        if event.verb == "retried" and self._was_just_shown(event.message):
            self.note(logging.WARNING, event.message.partition("\n")[0])
        elif event.verb not in ENDED:  # `conclude` tells the end
            super().event(event)

    def tick(self) -> None:
        text = self._pace.describe()
        if text == self._said:
            return
        if self._errors.isatty():
            self._said = text
            self._draw_bar(text)
        elif text and time.monotonic() - self._said_at >= PLAIN_PROGRESS_EVERY:
            self._said, self._said_at = text, time.monotonic()
            self._tell(text)

    def conclude(self, result: JobResult) -> None:
        took = f" after {time_taken(result.attempts)}" if result.attempts else ""
        if result.failure:
            headline, _, rest = self._without_repeats(result.failure).describe().partition("\n")
            self._tell(f"Job {result.id} failed{took} ({result.failure.kind}): {headline}", "bold red")
            self._tell(rest)
        elif result.status == "succeeded":
            self._tell(f"Job {result.id} succeeded{took}", "bold green")
        elif result.status == "cancelled":
            self._tell(f"Job {result.id} was cancelled{took}", "bold magenta")
        else:
            self._tell(f"Job {result.id} is still {result.status}", "bold yellow")
        value = "" if result.value is None else value_text(result.value, 400)
        facts = {"Value": value, "Metrics": metrics_text(result.metrics, 12), "Checkpoint": result.checkpoint}
        for name, fact in (facts | {"Output": result.output}).items():
            self._tell(f"{name}: {fact}" if fact else "")

    def _without_repeats(self, failure: Failure) -> Failure:
        """Drop a failure's traceback or last lines if they have only just scrolled past."""
        shown = self._was_just_shown(failure.traceback or "\n".join(failure.last_lines))
        return failure.model_copy(update={"traceback": None, "last_lines": []}) if shown else failure

    def _was_just_shown(self, detail: str) -> bool:
        return detail.strip().rpartition("\n")[2] in "\n".join("\n".join(self._recent).splitlines()[-50:])

    def _tell(self, text: str, style: str = "") -> None:
        with ignoring(OSError):
            if text and self._errors.isatty():
                self._console.print(Text(text, style))
            elif text:
                print(text, file=self._errors, flush=True)

    def _draw_bar(self, text: str) -> None:
        row, share = Table.grid(padding=(0, 1)), self._pace.share
        label = Text("".join(filter(str.isprintable, text)), no_wrap=True, overflow="ellipsis")
        row.add_row(ProgressBar(total=None if share is None else 1, completed=share or 0, width=24), label)
        with ignoring(OSError):
            if self._live is None:
                self._live = Live(console=self._console, transient=True, auto_refresh=False, redirect_stdout=False)
                self._live.start()
            self._live.update(row, refresh=True)

    def _hide_bar(self) -> None:
        live, self._live, self._said = self._live, None, ""
        with ignoring(OSError):
            if live:
                live.stop()
