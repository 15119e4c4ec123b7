"""The head's work for an output in a store. It runs the upload queue, and commits what the nodes have uploaded."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from prefect_trainer._remote.agent import messages as gang
from prefect_trainer._remote.agent.head import head
from prefect_trainer._remote.agent.head.upload_queue import Action, Pending, UploadQueue, WriteManifest
from prefect_trainer._remote.agent.uploader import Uploader
from prefect_trainer._remote.common import checkpoints
from prefect_trainer._remote.protocol.frames import Notice, Saved
from prefect_trainer._remote.store.checkpoints import Manifest


class StoreCommitter:
    def __init__(
        self,
        uploader: Uploader,
        nodes: int,
        perform: Callable[[head.Tell | Saved | Notice], None],
    ) -> None:
        self._uploader, self._spec, self._store = uploader, uploader.own.spec, uploader.own.store
        self._perform, self._output = perform, Path(self._spec.output)
        self.uploads = UploadQueue(nodes, self._spec.keep_checkpoints)
        self._stored = uploader.own.checkpoints
        self._holders: dict[str, set[int]] = {}
        self._own_saves: Counter[int] = Counter()
        self._own_files: set[str] = set()  # the script's checkpoints that are one file each
        self._has_warned_of_clash = False
        uploader.run(partial(self._stored.remove_partial, self._spec.job, self._spec.attempt), lambda _: None)

    def observe(self, event: head.Event) -> bool:
        """Update the upload queue from an event for the head. Return True if the head itself need not see the event."""
        if isinstance(event, head.Disconnected):
            self._carry_out(self.uploads.lost(event.node))
        if not isinstance(event, gang.Envelope) or event.attempt != self._spec.attempt:
            return False
        if isinstance(event.message, gang.Leave):
            self._holders.setdefault(event.message.name, set()).add(event.sender)
        elif isinstance(event.message, gang.Uploaded):
            self._carry_out(self.uploads.uploaded(event.sender, event.message))
        elif isinstance(event.message, gang.Finished):
            self._carry_out(self.uploads.finished(event.sender))
        return isinstance(event.message, (gang.Uploaded, gang.Finished))

    def submit(self, commit: head.Commit) -> None:
        stages = checkpoints.stages(checkpoints.path_of(self._output, commit.name))
        needs = [stage["name"] for stage in stages.values()]
        answer = head.Tell(commit.node, gang.Answer(commit.request, commit.name))
        self._carry_out(
            self.uploads.add(Pending(commit.name, commit.step, self._holders.pop(commit.name), needs), answer)
        )

    def submit_scripts_own(self, path: str, step: int, nodes: int) -> None:
        name = checkpoints.folder_name(self._spec.job, self._spec.attempt, step, self._own_saves[step])
        self._own_saves[step] += 1
        if os.path.isfile(self._output / path):
            self._own_files.add(name)
        self._perform(head.Tell(None, gang.Gather(name, path)))
        holders = {0} if name in self._own_files else set(range(nodes))  # any node may have a shard
        self._carry_out(self.uploads.add(Pending(name, step, holders, own=path), None))

    def hurry(self) -> None:
        self._carry_out(self.uploads.hurry())

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, WriteManifest):
                self._uploader.run(partial(self._write_manifest, action.checkpoint), self._committed)
            elif isinstance(action, head.Tell) and isinstance(action.message, gang.Drained):
                self._after_pruning(action)
            else:
                self._perform(action)

    def _after_pruning(self, action: head.Tell) -> None:
        self._uploader.run(lambda: None, lambda _: self._perform(action))

    def _write_manifest(self, checkpoint: Pending) -> None:
        manifest = Manifest(checkpoint.name, own=checkpoint.own, is_file=checkpoint.name in self._own_files)
        writers = Counter(file for files in checkpoint.files.values() for file in files)
        if clashes := [file for file, count in writers.items() if count > 1]:
            ours = [f"{manifest.folder}/{file}" for file in clashes if file in checkpoint.files[0]]
            self._store.put({name: self._output / name for name in ours})
            if not self._has_warned_of_clash:
                self._has_warned_of_clash = True
                self._uploader.warn(
                    f"Several nodes wrote {clashes[0]} into one checkpoint, and all will resume from one copy of it. "
                    "If it differs between them, put the rank in its name."
                )
        self._uploader.require_lease()
        self._stored.commit(manifest, writers)

    def _committed(self, error: str) -> None:
        if keep := self._spec.keep_checkpoints:
            removed: list[str] = []
            prune = partial(
                self._stored.prune, self._spec.job, keep, self._uploader.own.resumes_from, self._spec.retries.skipped
            )
            self._uploader.run(
                lambda: removed.extend(prune()), lambda _: self._perform(head.Tell(None, gang.Discard(removed)))
            )
        self._carry_out(self.uploads.committed(error))
