"""Commits and prunes checkpoints on a disk, for the head.

It has a thread, since syncing and pruning can take seconds.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from prefect_trainer._remote.agent.head.head import Commit, Committed
from prefect_trainer._remote.protocol.errors import SetupError
from prefect_trainer._remote.protocol.spec import NodeSpec
from prefect_trainer._remote.store.checkpoints import Checkpoints, Manifest
from prefect_trainer._remote.store.lease import Lease


class Committer:
    def __init__(
        self,
        spec: NodeSpec,
        checkpoints: Checkpoints,
        lease: Lease | None,
        resumed_from: str | None,
        on_done: Callable[[Committed], None],
    ) -> None:
        self._spec, self._checkpoints, self._lease = spec, checkpoints, lease
        self._resumed_from, self._on_done = resumed_from, on_done
        self._commits: queue.Queue[Commit | None] = queue.Queue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, commit: Commit) -> None:
        self._commits.put(commit)

    def close(self) -> None:
        """Wait for the submitted commits, and end the thread."""
        self._commits.put(None)
        self._thread.join()

    def _work(self) -> None:
        with suppress(OSError):
            self._checkpoints.remove_partial(self._spec.job, self._spec.attempt)
        while commit := self._commits.get():
            self._commit(commit)

    def _commit(self, commit: Commit) -> None:
        spec = self._spec
        try:
            if self._lease:
                self._lease.check()
            self._checkpoints.commit(Manifest(commit.name))
        except (OSError, SetupError) as error:
            self._on_done(Committed(commit, str(error)))
            return
        self._on_done(Committed(commit))
        if spec.keep_checkpoints:
            with suppress(OSError):  # the next commit tries again
                self._checkpoints.prune(spec.job, spec.keep_checkpoints, self._resumed_from, spec.retries.skipped)
