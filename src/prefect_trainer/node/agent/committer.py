"""Carries out the head's commits on a thread, since syncing and pruning can take seconds."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from pathlib import Path

from prefect_trainer.node import checkpoints
from prefect_trainer.node.agent.head import Commit, Committed
from prefect_trainer.node.spec import NodeSpec


class Committer:
    def __init__(self, spec: NodeSpec, resumed_from: str | None, on_done: Callable[[Committed], None]) -> None:
        self._spec, self._resumed_from, self._on_done = spec, resumed_from, on_done
        self._commits: queue.SimpleQueue[Commit | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, commit: Commit) -> None:
        self._commits.put(commit)

    def close(self) -> None:
        """Wait for what was submitted."""
        self._commits.put(None)
        self._thread.join()

    def _work(self) -> None:
        spec, output = self._spec, Path(self._spec.output)
        while commit := self._commits.get():
            try:
                checkpoints.commit(checkpoints.path_of(output, commit.name))
            except OSError as error:
                self._on_done(Committed(commit, str(error)))
                continue
            self._on_done(Committed(commit))
            if spec.keep_checkpoints:
                checkpoints.prune(output, spec.job, spec.attempt, spec.keep_checkpoints, self._resumed_from)
