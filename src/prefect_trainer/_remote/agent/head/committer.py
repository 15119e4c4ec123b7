"""The head's work on the disk. It has a thread, since syncing and pruning can take seconds."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from prefect_trainer._remote.agent.head.head import Commit, Committed
from prefect_trainer._remote.common import checkpoints, disks
from prefect_trainer._remote.common.workdir import OUR_FOLDER
from prefect_trainer._remote.protocol.spec import NodeSpec

FENCE_EVERY = 2


def choose_checkpoint(spec: NodeSpec) -> tuple[str | None, list[str]]:
    """The name of the one to resume from, and warnings."""
    output = Path(spec.output)
    if spec.on_network_disk:
        disks.refresh(output / "checkpoints")
    chosen = checkpoints.latest(output, spec.passed_over, spec.only_checkpoints_of)
    newest = checkpoints.latest(output, (), spec.only_checkpoints_of)
    warnings = [
        f"The checkpoint {path.name} is damaged, and is not used: its complete.json cannot be read."
        for path in checkpoints.damaged(output)
    ]
    folder = output / "checkpoints"
    if spec.keep_checkpoints and (folder.is_symlink() or os.path.ismount(folder)):
        warnings.append("keep_checkpoints: `checkpoints` is a link or a mount, so nothing in it is removed.")
    if chosen and newest and chosen != newest:
        warnings.append(checkpoints.PASSED_OVER.format(newest=newest.name, chosen=chosen.name))
    return chosen.name if chosen else None, warnings


class Committer:
    def __init__(
        self,
        spec: NodeSpec,
        resumed_from: str | None,
        on_done: Callable[[Committed], None],
        on_superseded: Callable[[], None],
    ) -> None:
        self._spec, self._resumed_from, self._output = spec, resumed_from, Path(spec.output)
        self._on_done, self._on_superseded = on_done, on_superseded
        self._fence = disks.Fence(self._output / OUR_FOLDER, spec.job, spec.attempt) if spec.on_network_disk else None
        self._commits: queue.Queue[Commit | None] = queue.Queue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, commit: Commit) -> None:
        self._commits.put(commit)

    def close(self) -> None:
        """Wait for what was submitted."""
        self._commits.put(None)
        self._thread.join()

    def _work(self) -> None:
        with suppress(OSError):
            checkpoints.remove_partial(self._output, self._spec.job, self._spec.attempt)
        while not self._is_superseded():
            with suppress(queue.Empty):
                commit = self._commits.get(timeout=FENCE_EVERY if self._fence else None)
                if commit is None or self._is_superseded():
                    return
                self._commit(commit)

    def _is_superseded(self) -> bool:
        if is_passed := bool(self._fence and self._fence.is_passed()):
            self._on_superseded()
        return is_passed

    def _commit(self, commit: Commit) -> None:
        spec = self._spec
        try:
            checkpoints.commit(checkpoints.path_of(self._output, commit.name))
        except OSError as error:
            self._on_done(Committed(commit, str(error)))
            return
        self._on_done(Committed(commit))
        if spec.keep_checkpoints:
            with suppress(OSError):  # the next commit tries again
                checkpoints.prune(self._output, spec.job, spec.keep_checkpoints, self._resumed_from, spec.passed_over)
