"""Keeps a running job's artifacts up to date from a thread of its own, so that the monitor never waits for Prefect."""

from __future__ import annotations

import contextvars
import threading
import time

from prefect_trainer.reporting.artifacts import Board
from prefect_trainer.reporting.polling import minding_the_limit, paced
from prefect_trainer.storage import records

PROGRESS_EVERY = 3
SUMMARY_EVERY = 30


class LiveArtifacts(threading.Thread):
    def __init__(self, job_id: str, board: Board) -> None:
        super().__init__(daemon=True, name=f"artifacts {job_id}")
        self._job_id, self._board, self._run_context = job_id, board, contextvars.copy_context()
        self.changed, self.over = threading.Event(), threading.Event()

    def run(self) -> None:
        self._run_context.run(self._update)

    def _update(self) -> None:
        began = time.monotonic()
        summary_at, pause = began + SUMMARY_EVERY, 1.0
        while not self.over.wait(pause):
            # A long job is updated more rarely, down to once a minute.
            pause = paced(min(PROGRESS_EVERY + (time.monotonic() - began) / 100, 60))
            if not self.changed.is_set():
                continue
            self.changed.clear()
            with minding_the_limit():  # the next update makes up for a lost one
                self._board.show_progress()
                if (now := time.monotonic()) >= summary_at and (record := records.find(self._job_id)):
                    self._board.show_summary(record.result())
                    summary_at = time.monotonic() + max(SUMMARY_EVERY, 5 * pause, 50 * (time.monotonic() - now))
