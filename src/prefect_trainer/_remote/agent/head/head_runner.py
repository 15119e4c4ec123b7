"""Runs the head, with its link and its work on the disk."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from prefect_trainer._remote.agent import messages as gang
from prefect_trainer._remote.agent import output_folder
from prefect_trainer._remote.agent.head import head
from prefect_trainer._remote.agent.head.committer import Committer
from prefect_trainer._remote.agent.link import HeadLink
from prefect_trainer._remote.agent.loop import Loop
from prefect_trainer._remote.agent.supervisor import CannotStart, Event, Happened
from prefect_trainer._remote.common import checkpoints
from prefect_trainer._remote.protocol.errors import SetupError
from prefect_trainer._remote.protocol.frames import Alive, FrameWriter, Notice, Saved
from prefect_trainer._remote.protocol.spec import NodeSpec
from prefect_trainer._remote.protocol.topology import Node
from prefect_trainer._remote.store import lease
from prefect_trainer._remote.store.checkpoints import Checkpoints
from prefect_trainer._remote.store.folder import FolderStore

if TYPE_CHECKING:
    from prefect_trainer._remote.agent.head.store_committer import StoreCommitter
    from prefect_trainer._remote.agent.head.upload_queue import Pending
    from prefect_trainer._remote.agent.script_checkpoints import ScriptCheckpoints
    from prefect_trainer._remote.agent.uploader import Uploader

LOOK_EVERY = 0.1  # for the script's own checkpoints
LEASE_EVERY = 2  # on a disk, where ranks write with no check of their own


class HeadRunner:
    """The head's driver: it feeds events to the state machine, and carries out its actions.

    Node 0 has no socket to the head, so its messages go through `to_node_zero`.
    """

    def __init__(
        self,
        loop: Loop,
        spec: NodeSpec,
        nodes: list[Node],
        port: int,
        frames: FrameWriter,
        to_node_zero: Callable[[Event], None],
        uploader: Uploader | None,
    ) -> None:
        self._loop, self._spec, self._frames, self._to_node_zero = loop, spec, frames, to_node_zero
        self._scripts_own: ScriptCheckpoints | None = None
        self._threads: list[output_folder.Repeating] = []
        self._lease = uploader.own.lease if uploader else None
        try:
            found = uploader.own.checkpoints if uploader else self._take_folder()
        except OSError as error:
            raise SetupError(f"output: {error}", transient=True) from None
        checkpoint, is_unproven = self._choose(found, uploader)
        self._link = HeadLink(loop, port, spec, self.step)
        self.machine = head.Head(spec, nodes, checkpoint, time.monotonic())
        self.machine.is_unproven = is_unproven
        self._nodes = len(nodes)
        self._in_store = self._store_committer(uploader) if uploader else None
        self._committer = self._in_store or Committer(
            spec, found, self._lease, checkpoint, lambda done: loop.soon(partial(self.step, done))
        )
        if uploader and self._lease:  # until its last upload, so `close` does not end it
            output_folder.Repeating(lease.RENEW_EVERY, self._renew_lease)

    @property
    def unsaved(self) -> Pending | None:
        return self._in_store.uploads.unsaved if self._in_store else None

    @property
    def socket(self) -> int:
        return self._link.listener.fileno()

    def step(self, event: head.Event) -> None:
        if self._in_store and self._in_store.observe(event):
            return
        for action in self.machine.step(event, time.monotonic()):
            self._perform(action)

    def watch_output(self) -> None:
        if self._lease and not self._in_store:
            self._threads.append(output_folder.Repeating(LEASE_EVERY, self._renew_lease))
        if self._spec.stall_timeout:
            changes = output_folder.Changes(self._spec, partial(self._loop.soon, self._note_life))
            self._threads.append(output_folder.Repeating(self._spec.stall_timeout / 20, changes.look))
        if self._scripts_own:
            self._threads.append(output_folder.Repeating(LOOK_EVERY, self._look_for_checkpoint))

    def close(self, has_succeeded: bool) -> None:
        """Finish the work on the disk, once this node's ranks are gone."""
        if isinstance(self._committer, Committer):
            self._committer.close()
        for thread in self._threads:
            thread.closed.set()
        if self._scripts_own and self._threads:
            self._threads[-1].join(1)  # a large copy is not waited for
            with suppress(OSError):
                self._look_for_checkpoint(is_last=True)
            if has_succeeded:
                self._scripts_own.drop_copies()
        if self._lease and not self._in_store and has_succeeded:
            for thread in self._threads[:1]:  # or it could renew the lease after its release
                thread.join(1)
            with suppress(OSError):
                self._lease.release()
        self._loop.turn(0)

    def _take_folder(self) -> Checkpoints:
        """Open the output folder's checkpoints, and on a network disk take over its lease.

        There, nodes of an earlier attempt may still be alive. The lease shuts them out.
        """
        store = FolderStore(Path(self._spec.output), self._spec.on_network_disk)
        if self._spec.on_network_disk:
            self._lease = lease.Lease(store, self._spec.job, self._spec.first_attempt)
            with suppress(OSError):  # a full disk ends no job
                self._lease.take_over()
        return Checkpoints(store)

    def _renew_lease(self) -> None:
        assert self._lease
        try:
            self._lease.renew()
        except SetupError as error:
            self._loop.soon(partial(self._to_node_zero, CannotStart(str(error))))

    def _perform(self, action: head.Action) -> None:
        if isinstance(action, head.Tell):
            envelope = gang.Envelope(self._spec.attempt, 0, action.message)
            self._link.send(action.node, envelope)
            if action.node in (None, 0):
                self._to_node_zero(envelope)
            if self._in_store and isinstance(action.message, gang.ENDINGS):
                self._in_store.hurry()
        elif isinstance(action, head.Commit):
            self._committer.submit(action)
            self._excuse_waiting()
        else:
            if isinstance(action, Saved):
                self.machine.checkpoint = action.name
            self._frames.write(action)

    def _store_committer(self, uploader: Uploader) -> StoreCommitter:
        from prefect_trainer._remote.agent.head.store_committer import StoreCommitter  # few jobs need its imports

        return StoreCommitter(uploader, self._nodes, self._perform)

    def _excuse_waiting(self) -> None:
        """Report progress while writers wait for a slow store, so that the wait does not count as a stall."""
        if self._in_store and self._in_store.uploads.holds_writers_back:
            self._frames.write(Alive())
            self.step(gang.Envelope(self._spec.attempt, 0, gang.Advanced()))
            self.step(gang.Envelope(self._spec.attempt, 0, gang.Idle(0)))
            self._loop.within(0.5, self._excuse_waiting)

    def _choose(self, found: Checkpoints, uploader: Uploader | None) -> tuple[str | None, bool]:
        if self._spec.checkpoint_glob:
            from prefect_trainer._remote.agent.script_checkpoints import ScriptCheckpoints  # few jobs need its imports

            self._scripts_own = ScriptCheckpoints(self._spec)
        checkpoint, is_unproven, warnings = uploader.own.resumes_from if uploader else None, False, list[str]()
        try:
            if self._scripts_own and uploader:
                self._scripts_own.take_as_settled()
            elif self._scripts_own:
                choice = self._scripts_own.choose()
                checkpoint, is_unproven, warnings = choice.checkpoint, choice.is_unproven, choice.warnings
        except OSError as error:
            raise SetupError(f"checkpoint_glob: {error}") from None
        if not self._scripts_own and not uploader:
            chosen = found.newest(self._spec.retries.skipped, self._spec.only_checkpoints_of)
            checkpoint, warnings = (
                chosen.name if chosen else None,
                found.warnings(chosen, self._spec.only_checkpoints_of),
            )
            folder = Path(self._spec.output, "checkpoints")
            if self._spec.keep_checkpoints and (folder.is_symlink() or os.path.ismount(folder)):
                warnings.append("keep_checkpoints: `checkpoints` is a link or a mount, so nothing in it is removed.")
        if self._spec.may_resume and not checkpoint and not warnings:
            warnings = output_folder.unused_checkpoints(self._spec)
        for warning in warnings:
            self._frames.write(Notice(warning))
        return checkpoint, is_unproven

    def _note_life(self) -> None:
        self._frames.write(Alive())
        self._to_node_zero(Happened.ACTIVITY)

    def _look_for_checkpoint(self, is_last: bool = False) -> None:
        if self._scripts_own and (name := self._scripts_own.look(is_last)):
            self._loop.soon(partial(self._announce, name))

    def _announce(self, name: str) -> None:
        numbers = re.findall(r"\d{1,15}", checkpoints.relative_path(name).rpartition("/")[2].partition(".")[0])
        step = int(numbers[-1]) if numbers else 0
        self._to_node_zero(Happened.PROGRESS)
        if self._in_store:
            self._in_store.submit_scripts_own(checkpoints.relative_path(name), step, self._nodes)
        else:
            self._perform(Saved(name, step))
