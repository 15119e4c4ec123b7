"""A node's entry point: it meets the gang, runs the ranks, and decides when and how the node ends."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from prefect_trainer.node import checkpoints, keeper, machine
from prefect_trainer.node.gang import Head, Member
from prefect_trainer.node.loop import Loop, Message
from prefect_trainer.node.protocol import ROLE_RANK, SPEC, Exit, FrameWriter, Outcome, follows_a_peer
from prefect_trainer.node.ranks import CannotStart, Ranks
from prefect_trainer.node.topology import Topology

TIME_TO_EXIT = 0.5  # for a rank that has raised to run its exit handlers
TIME_FOR_CAUSE = 5.0  # a rank lost a peer: the peer's own error should come first
TIME_FOR_SERVICE = 5.0
BATCH = 0.01  # output gathers for this long, so that a chatty rank costs few frames


class Supervisor:
    def __init__(self, topology: Topology, folder: Path) -> None:
        self._topology, self._spec = topology, topology.spec
        self._loop = Loop()
        self._frames = FrameWriter(open(sys.stdout.fileno(), "wb", closefd=False))  # noqa: SIM115
        self._ranks = Ranks(self._loop, topology, folder, self._frames, self._hear)
        self._holder, self._port = machine.reserve_port()
        self._gang: Head | Member | None = None
        self._outcome: Outcome | None = None  # the first reason to end stands
        self._message, self._passing = "", False
        self._started = self._stopping = self._polls = self._done = self._over = self._active = False
        self._signalled = False
        self._told_active = self._rested = 0.0
        self._output = Path(self._spec["output"])
        self._pinned = checkpoints.latest(self._output, (checkpoints.job_tag(self._spec["job"]), self._spec["attempt"]))

    def run(self) -> int:
        loop, spec = self._loop, self._spec
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.on_signal(number, self._on_sigterm)
        loop.on_signal(keeper.KEEPER_DIED, self._on_keeper_death)
        loop.after("deadline", spec["time_left"], lambda: self._tell("stop", reason="timeout"))
        loop.after("start", spec["start_timeout"], self._give_up_waiting)
        self._frames.write("hello", checkpoint=self._pinned and self._pinned.name)
        try:
            self._gang = (Member if self._topology.me.number else Head)(loop, self._topology, self._port, self._hear)
        except OSError as error:
            self._passing = True
            self._end("setup", f"cannot listen on port {spec['port']}: {error.strerror}")
        while not self._over:
            self._frames.flush()
            loop.turn()
            if self._active and not self._over:
                self._note_activity()
        return self._exit()

    def _on_sigterm(self) -> None:
        self._signalled = True
        self._tell("stop", reason="stopped")

    def _on_keeper_death(self) -> None:
        self._signalled = True
        self._end("stopped")

    def _tell(self, kind: str, **fields: object) -> None:
        """Say something to the whole gang, this node included."""
        if self._gang:
            self._gang.tell(kind, **fields)
        if not isinstance(self._gang, Head):
            self._hear({"kind": kind, **fields})

    def _hear(self, message: Message) -> None:
        kind = message["kind"]
        if kind == "active":
            self._active = True
        elif self._over:
            return
        elif kind == "start":
            self._start(message["ports"])
        elif kind == "tracker":
            self._tell("release")
        elif kind == "release" and not self._stopping:
            self._ranks.release()
        elif kind == "changed":
            self._review()
        elif kind == "polls" and not self._polls:
            self._polls = True
            self._tell("polls")
        elif kind == "setup":
            self._end("setup", message["message"])
        elif kind == "stop":
            self._stop(message["reason"], self._spec["grace_period"])
        elif kind == "finish":
            self._finish()
        elif kind == "stall":
            self._outcome = self._outcome or "stalled"
            self._ranks.ask_for_stacks()
            self._loop.after("end", 0.5, self._end)
        elif kind in ("abort", "lost") and not self._stopping and not self._loop.pending("end"):
            self._ranks.reap()  # a rank here may have failed first
            lost = self._topology.nodes[message.get("node", 0)].name
            self._wind_down(*(("aborted", "") if kind == "abort" else ("lost", f"lost contact with {lost}")))

    def _start(self, ports: list[int]) -> None:
        if self._started:
            return
        self._started = self._active = True
        self._loop.after("start", None, self._give_up_waiting)
        self._frames.write("started")
        if self._spec["launcher"] in ("xgboost", "plain") or self._topology.me.service:
            self._holder.close()  # these may bind the port without SO_REUSEADDR
        try:
            self._ranks.start(ports, self._pinned)
        except CannotStart as error:
            self._end("setup", str(error))

    def _give_up_waiting(self) -> None:
        missing = ", ".join(self._gang.missing()[:8] if self._gang else ())
        self._end("setup", f"{missing} did not join within start_timeout ({self._spec['start_timeout']:g}s)")

    def _note_activity(self) -> None:
        self._active, stall_timeout = False, self._spec["stall_timeout"]
        if stall_timeout and isinstance(self._gang, Head) and self._started and not self._stopping:
            self._loop.after("stall", stall_timeout * 1.1, lambda: self._tell("stall"))
        elif stall_timeout and self._gang and time.monotonic() - self._told_active > stall_timeout / 10:
            self._told_active = time.monotonic()
            self._gang.tell("active")
        self._frames.flush()
        if time.monotonic() - self._rested < BATCH:  # after a lone message, a rest would only be one more wake-up
            time.sleep(BATCH)
        self._rested = time.monotonic()

    def _review(self) -> None:
        """Act on the ranks' state, after any of them has raised or exited."""
        faults = self._ranks.faults()
        if self._loop.pending("end"):
            if not self._ranks.running() and self._outcome != "stalled":
                self._end()
        elif self._stopping:
            if not self._ranks.running():
                self._leave_when_free()
        elif any(not follows_a_peer(fault) for fault in faults):
            self._wind_down("failed")
        elif faults:
            if not self._loop.pending("cause"):
                self._loop.after("cause", TIME_FOR_CAUSE, lambda: self._wind_down("failed"))
        elif self._ranks.all_ended():
            self._leave_when_free()

    def _leave_when_free(self) -> None:
        """The head stays until all are done: its launcher holds the store that the others use."""
        if self._gang and not self._done:
            self._done = True
            self._gang.tell("done")
        # A command's shell may be gone while the program that it started is still saving.
        if self._stopping and not self._topology.group["per_process"] and machine.descendants():
            self._loop.after("linger", 0.05, self._leave_when_free)
        elif isinstance(self._gang, Member) or self._gang is None or self._gang.all_done():
            self._end("succeeded")

    def _finish(self) -> None:
        if self._topology.me.service and not self._stopping:
            self._polls = False
            self._stop("succeeded", min(TIME_FOR_SERVICE, self._spec["grace_period"]))
        elif self._done:
            self._leave_when_free()

    def _stop(self, reason: Outcome, grace: float) -> None:
        if self._stopping or self._loop.pending("end"):
            return
        self._stopping, self._outcome = True, self._outcome or reason
        self._loop.after("stall", None, self._end)
        self._loop.after("cause", None, self._end)
        self._loop.after("grace", grace, self._end)
        self._frames.write("stopping")
        self._ranks.ask_to_stop(self._polls)
        if self._started:
            self._review()
        else:
            self._end()

    def _wind_down(self, outcome: Outcome, message: str = "") -> None:
        """Kill the ranks, except that one which has raised gets a moment to exit by itself."""
        if self._over or self._loop.pending("end"):
            return
        self._outcome, self._message = self._outcome or outcome, message
        leaving = [child for child in self._ranks.running() if child.failed_at and outcome == "failed"]
        self._loop.after("end", TIME_TO_EXIT if leaving else 0, self._end)
        if outcome == "failed":
            self._tell("abort")
        self._ranks.kill(spare=leaving)

    def _end(self, outcome: Outcome = "aborted", message: str = "") -> None:
        if self._outcome is None:
            self._outcome, self._message = outcome, message
        self._over = True
        if self._outcome == "setup":
            self._tell("abort")

    def _exit(self) -> int:
        stacks = self._ranks.stacks() if self._outcome == "stalled" else ""
        self._ranks.close()
        faults, newest = self._ranks.faults(), checkpoints.latest(self._output)
        status = faults[0]["status"] if faults else int(self._outcome != "succeeded")
        state: Exit = {
            "exit_code": status if status >= 0 else 128 - status,
            "outcome": self._outcome or "aborted",
            "message": self._message,
            "passing": self._passing,
            "signalled": self._signalled,
            "faults": faults,
            "values": [self._ranks.values.get(rank) for rank in self._topology.me.ranks],
            "metrics": self._ranks.metrics,
            "checkpoint": newest.name if newest else None,
            "stacks": stacks,
        }
        self._frames.write("exit", **state)
        self._frames.flush()
        return state["exit_code"]


def main() -> None:
    folder = Path(tempfile.mkdtemp(prefix="prefect-trainer-"))
    keeper.fork_if_asked(folder)
    machine.adopt_orphans()
    machine.give_user_a_home(folder / "home")
    status = Supervisor(Topology(json.loads(os.environ[SPEC]), int(os.environ[ROLE_RANK])), folder).run()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)
