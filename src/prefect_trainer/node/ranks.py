"""Starting a node's ranks, and hearing from them.

The supervisor is the parent of every rank, also under torchrun. torchrun does the rendezvous and starts one
stand-in for each rank, which hands over the variables that it was given. That way we see each rank's true exit code,
and torchrun can neither rewrite its arguments nor cut its grace period short.
"""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect_trainer.node import channel, environment, hooks, machine
from prefect_trainer.node.children import Child, kill_descendants
from prefect_trainer.node.environment import Env
from prefect_trainer.node.loop import Connection, Loop, Message
from prefect_trainer.node.protocol import Fault, FrameWriter
from prefect_trainer.node.text import Masker
from prefect_trainer.node.topology import Topology

BUNDLE = Path(__file__).parents[2]
REPORT_BATCH = 0.5  # each frame wakes the engine and the watcher, which may share the ranks' cores


class CannotStart(Exception):
    """The node lacks something that the job needs."""


class Ranks:
    def __init__(
        self, loop: Loop, topology: Topology, folder: Path, frames: FrameWriter, notify: Callable[[Message], None]
    ) -> None:
        """`notify` hears `active`, `polls`, `changed` and `setup`."""
        self._loop, self._topology, self._folder, self._frames, self._notify = loop, topology, folder, frames, notify
        self._mask = Masker(os.environ.get(name, "") for name in topology.spec["secrets"])
        self._recipe = json.loads((BUNDLE / "roles" / f"{topology.me.role}.json").read_bytes())
        self._oom_kills = machine.oom_kills()
        self._reports: list[Message] = []
        self.children: list[Child] = []
        self.values: dict[int | None, Any] = {}
        self.metrics: dict[str, Any] = {}
        self.accepting = True
        self._held: dict[int, Env] = {}
        (folder / "stacks").mkdir()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(folder / "socket"))
        self._listener.listen(1024)
        loop.watch(self._listener, lambda: Connection(loop, self._listener.accept()[0], self._receive))
        loop.on_signal(signal.SIGCHLD, self.reap)

    def start(self, ports: list[int], checkpoint: Path | None) -> None:
        topology, spec = self._topology, self._topology.spec
        self._check_gpus()
        env = environment.node_env(topology, ports, checkpoint)
        paths = [str(BUNDLE), *(os.path.normpath(os.path.join(spec["work"], path)) for path in self._recipe["paths"])]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, env.get("PYTHONPATH")]))
        env[channel.FOLDER] = str(self._folder)
        env["TRAINER_PYTHON"] = sys.executable
        if spec["launcher"] == "xgboost" and not topology.me.service:
            # Workers knock for only a few seconds, so they start once the tracker listens.
            self._held = {rank: {**env, **environment.rank_env(topology, ports, rank)} for rank in topology.me.ranks}
            if topology.me.number == 0:
                self._start_helper("xgboost_tracker", {k: v for k, v in self._held[0].items() if k != "RANK"})
            return
        if spec["launcher"] == "torchrun" and topology.group["per_process"] and not topology.me.service:
            if importlib.util.find_spec("torch"):
                self._start_helper("torchrun", {**env, **environment.torchrun_env(topology, ports)})
                return
            if topology.world_size > 1:
                raise CannotStart(
                    f"{topology.world_size} processes need torchrun, but {sys.executable} has no torch. "
                    "Use an image with PyTorch, add torch to `packages`, or choose the runtime `plain`."
                )
        for rank in topology.me.ranks:
            self._start_rank(rank, {**env, **environment.rank_env(topology, ports, rank)})

    def release(self) -> None:
        """Start the ranks that waited for XGBoost's tracker."""
        while self._held:
            self._take_over(self._held.pop(min(self._held)))

    def running(self) -> list[Child]:
        return [child for child in self.children if child.rank is not None and child.status is None]

    def all_ended(self) -> bool:
        return sum(child.rank is not None for child in self.children) == len(self._topology.me.ranks) and (
            not self.running()
        )

    def faults(self) -> list[Fault]:
        failed = [child for child in self.children if child.failed_at]
        oom_killer_ran = bool(failed) and machine.oom_kills() > self._oom_kills
        return [child.fault(oom_killer_ran) for child in failed]

    def reap(self) -> None:
        by_pid = {child.pid: child for child in self.children if child.status is None}
        ended = []
        while by_pid:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            if child := by_pid.pop(pid, None):
                self._ended(child, status)
                ended.append(child)
        for child in ended:
            for _ in range(2):  # for its last words, whose connection may still wait to be accepted
                self._loop.read_ready()
            child.flush()
        self._notify({"kind": "changed"})

    def ask_to_stop(self, polls: bool) -> None:
        """A job that polls `should_stop` is signalled only where it has a handler: SIGTERM would kill it unsaved."""
        self.accepting = False
        (self._folder / "stop").touch()
        for child in self.running():
            if not self._topology.group["per_process"]:
                if not polls:
                    machine.send_signal(-child.pid, signal.SIGTERM)
            elif not polls or machine.handles_sigterm(child.python_pid or child.pid):
                machine.send_signal(child.python_pid or child.pid, signal.SIGTERM)

    def ask_for_stacks(self) -> None:
        for pid in self._stack_files().keys() & {*machine.descendants(), *(child.pid for child in self.running())}:
            machine.send_signal(pid, hooks.DUMP_SIGNAL)

    def stacks(self) -> str:
        dumps = sorted(
            (int(path.name.split("-")[0]), pid, path.read_text(errors="replace"))
            for pid, path in self._stack_files().items()
        )
        text = "".join(f"rank {rank} (pid {pid}):\n{dump}\n" for rank, pid, dump in dumps if dump)
        return str(self._mask(text))

    def kill(self, spare: list[Child]) -> None:
        self.accepting = False
        for child in self.children:
            if child.status is None and child not in spare:
                child.kill()

    def close(self) -> None:
        """End everything, and pass on the last of its output."""
        self.kill(spare=[])
        kill_descendants()
        for _ in range(100):  # bounded: a process that we cannot see may hold a pipe
            if not self._loop.read_ready():
                break
        for child in self.children:
            child.flush()
        self._flush_reports()

    def _flush_reports(self) -> None:
        if self._reports:
            self._frames.write("reports", reports=self._reports)
            self._reports = []

    def _stack_files(self) -> dict[int, Path]:
        return {int(path.name.split("-")[1]): path for path in (self._folder / "stacks").iterdir()}

    def _check_gpus(self) -> None:
        wanted = self._topology.spec["gpus"]
        if wanted and (missing := sorted(set(wanted) - set(machine.visible_gpus()))):
            raise CannotStart(
                f"resources.gpus: this node was given {len(wanted)} GPUs, but nvidia-smi does not list "
                f"{', '.join(missing)}. Check the NVIDIA Container Toolkit with `prefect-trainer doctor`."
            )

    def _start_helper(self, module: str, env: Env) -> None:
        argv = [sys.executable, "-m", f"prefect_trainer.node.{module}"]
        self.children.append(Child(self._loop, None, argv, env, str(self._folder), self._output))

    def _start_rank(self, rank: int, env: Env) -> None:
        env = {**env, "TRAINER_RANK": str(rank)}
        argv = [environment.expand(word, env) for word in (*self._recipe["wrapper"], *self._recipe["argv"])]
        env = {**env, hooks.MAIN: "1"} if self._topology.group["per_process"] else env
        try:
            self.children.append(Child(self._loop, rank, argv, env, self._topology.spec["work"], self._output))
        except OSError as error:
            raise CannotStart(f"cannot run {argv[0]!r}: {error.strerror}") from None

    def _ended(self, child: Child, wait_status: int) -> None:
        child.exited(wait_status)
        aborted = child.status == -signal.SIGABRT  # as Gloo and JAX sometimes do while the interpreter shuts down
        killed_by_us = child.status == -signal.SIGKILL and not self.accepting
        if child.failed_at and child.error and (aborted or killed_by_us):
            child.status = 1  # it had raised before that
        elif child.returned and aborted:
            child.status = 0  # the work was done
        if child.status and self.accepting:
            child.failed_at = child.failed_at or time.time()

    def _output(self, child: Child, stream: str, lines: list[str]) -> None:
        self._notify({"kind": "active"})
        if not self._loop.pending("redraw") and not lines:
            self._loop.after("redraw", 1.1, self._show_redrawn_lines)
        if lines:
            self._frames.write("log", rank=child.rank, stream=stream, text=self._mask("\n".join(lines)))
            child.last_lines.extend(self._mask(line)[:2000] for line in lines[-20:])

    def _show_redrawn_lines(self) -> None:
        for child in self.children:
            child.show_redrawn_lines()

    def _receive(self, _: Connection, message: Message) -> None:
        kind = message.pop("kind")
        if kind == "stand-in":
            self._take_over(message["env"])
            return
        if kind == "tracker":
            self._notify({"kind": kind})
            return
        # Under a `command`, whatever speaks belongs to the node's one child, whichever rank it has.
        ranks = [child for child in self.children if child.rank is not None]
        child = next((child for child in ranks if child.rank == message["rank"]), ranks[0])
        message = {name: self._mask(value) for name, value in message.items()}
        if kind == "report":
            if not self._reports:
                self._loop.after("reports", REPORT_BATCH, self._flush_reports)
            self._reports.append(message)
            if message["rank"] == 0:
                self.metrics.update(message["metrics"])
        elif kind in ("saving", "saved"):
            self._frames.write(kind, **message)
        elif kind == "python":
            child.python_pid = message["pid"]
        elif kind == "value":
            self.values[child.rank], child.returned = message["value"], True
        elif kind == "error":
            self._raised(child, message)
        elif kind in ("polls", "setup"):
            self._notify({"kind": kind, **message})
        self._notify({"kind": "active"})

    def _take_over(self, env: Env) -> None:
        try:
            if self.accepting:
                self._start_rank(int(env["RANK"]), env)
        except CannotStart as error:
            self._notify({"kind": "setup", "message": str(error)})

    def _raised(self, child: Child, message: Message) -> None:
        """An exception fails a rank at once, as it may hang on its way out. One in its subprocess is only evidence."""
        if message["main"] or (child.error is None and not self._topology.group["per_process"]):
            child.error = (message["message"], message["traceback"])
        if message["main"] and self.accepting and child.status is None:
            child.failed_at = child.failed_at or time.time()
            self._loop.soon(lambda: self._notify({"kind": "changed"}))
