"""Keeps a running job's artifacts up to date from a thread of its own, so that the monitor never waits for Prefect."""

from __future__ import annotations

import contextvars
import threading
import time

from prefect_trainer.reporting.artifacts import Board
from prefect_trainer.reporting.polling import minding_the_limit, paced
from prefect_trainer.state import records

PROGRESS_EVERY = 3
SUMMARY_EVERY = 30


class LiveArtifacts(threading.Thread):
    def __init__(self, job_id: str, board: Board) -> None:
        super().__init__(daemon=True, name=f"artifacts {job_id}")
        self._job_id, self.board, self._run_context = job_id, board, contextvars.copy_context()
        self.over, self.summary_is_stale, self._progress_is_stale = threading.Event(), False, False
        self._first_report_at: float | None = None
        self._progress_at, self._summary_at = 0.0, time.monotonic() + SUMMARY_EVERY

    def note_reports(self) -> None:
        if self._first_report_at is None:
            self._first_report_at, self._summary_at = time.monotonic(), 0
        self.summary_is_stale = self._progress_is_stale = True

    def run(self) -> None:
        while not self.over.wait(1):
            self._run_context.run(self._update)

    def _update(self) -> None:
        """Update the progress and the summary, if they are stale and due.

        A job's first curves come at once. A long job is updated more rarely, down to once a minute.
        """
        now = time.monotonic()
        age = SUMMARY_EVERY if self._first_report_at is None else now - self._first_report_at
        pause = paced(min(PROGRESS_EVERY + age / 100, 60), len(self.board.runs))
        if self._progress_is_stale and now >= self._progress_at:
            self._progress_is_stale, self._progress_at = False, now + pause
            with minding_the_limit():  # the next update makes up for a lost one
                self.board.show_progress()
        if self.summary_is_stale and now >= self._summary_at:
            self.summary_is_stale = False
            with minding_the_limit():
                self.board.show_summary(records.load(self._job_id).result())
            usual = max(SUMMARY_EVERY, 5 * pause, 50 * (time.monotonic() - now))
            self._summary_at = time.monotonic() + min(usual, pause + 2 * age)
