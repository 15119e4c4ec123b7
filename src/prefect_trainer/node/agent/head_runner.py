"""Runs the head, with its link and its work on the disk."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from prefect_trainer.node import checkpoints
from prefect_trainer.node.agent import head, output_folder
from prefect_trainer.node.agent import messages as gang
from prefect_trainer.node.agent.committer import Committer, choose_checkpoint
from prefect_trainer.node.agent.link import HeadLink
from prefect_trainer.node.agent.loop import Loop
from prefect_trainer.node.agent.supervisor import Event, Happened
from prefect_trainer.node.errors import SetupError
from prefect_trainer.node.frames import Alive, FrameWriter, Notice, Saved
from prefect_trainer.node.spec import NodeSpec
from prefect_trainer.node.topology import Node

if TYPE_CHECKING:
    from prefect_trainer.node.agent.script_checkpoints import ScriptCheckpoints

LOOK_EVERY = 0.1  # for the script's own checkpoints


class HeadRunner:
    """`to_node_zero` stands for the socket that its own node lacks."""

    def __init__(
        self,
        loop: Loop,
        spec: NodeSpec,
        nodes: list[Node],
        port: int,
        frames: FrameWriter,
        to_node_zero: Callable[[Event], None],
    ) -> None:
        self._loop, self._spec, self._frames, self._to_node_zero = loop, spec, frames, to_node_zero
        self._scripts_own: ScriptCheckpoints | None = None
        self._threads: list[output_folder.Repeating] = []
        checkpoint, is_unproven = self._choose()
        self._link = HeadLink(loop, port, spec, self.step)
        self.machine = head.Head(spec, nodes, checkpoint, time.monotonic())
        self.machine.is_unproven = is_unproven
        superseded = partial(loop.soon, partial(to_node_zero, Happened.SUPERSEDED))
        self._committer = Committer(spec, checkpoint, lambda done: loop.soon(partial(self.step, done)), superseded)

    def step(self, event: head.Event) -> None:
        for action in self.machine.step(event, time.monotonic()):
            if isinstance(action, head.Tell):
                envelope = gang.Envelope(self._spec.attempt, 0, action.message)
                self._link.send(action.node, envelope)
                if action.node in (None, 0):
                    self._to_node_zero(envelope)
            elif isinstance(action, head.Commit):
                self._committer.submit(action)
            else:
                self._frames.write(action)

    def watch_output(self) -> None:
        if self._spec.stall_timeout:
            changes = output_folder.Changes(self._spec, partial(self._loop.soon, self._note_life))
            self._threads.append(output_folder.Repeating(self._spec.stall_timeout / 20, changes.look))
        if self._scripts_own:
            self._threads.append(output_folder.Repeating(LOOK_EVERY, self._look_for_checkpoint))

    def close(self, has_succeeded: bool) -> None:
        """Finish the work on the disk, once this node's ranks are gone."""
        self._committer.close()
        for thread in self._threads:
            thread.closed.set()
        if self._scripts_own and self._threads:
            self._threads[-1].join(1)  # a large copy is not waited for
            with suppress(OSError):
                self._look_for_checkpoint(is_last=True)
            if has_succeeded:
                self._scripts_own.drop_copies()
        self._loop.turn(0)

    def _choose(self) -> tuple[str | None, bool]:
        if self._spec.checkpoint_glob:
            from prefect_trainer.node.agent.script_checkpoints import ScriptCheckpoints  # few jobs need its imports

            self._scripts_own = ScriptCheckpoints(self._spec)
            try:
                choice = self._scripts_own.choose()
            except OSError as error:
                raise SetupError(f"checkpoint_glob: {error}") from None
            checkpoint, is_unproven, warnings = choice.checkpoint, choice.is_unproven, choice.warnings
        else:
            (checkpoint, warnings), is_unproven = choose_checkpoint(self._spec), False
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
        self.machine.checkpoint = name
        self._to_node_zero(Happened.PROGRESS)
        self._frames.write(Saved(name, int(numbers[-1]) if numbers else 0))
