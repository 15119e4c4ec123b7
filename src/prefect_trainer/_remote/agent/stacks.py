"""Collects the ranks' stacks. Each process writes its stacks to a file when it is signalled; see `hooks`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from prefect_trainer._remote.agent.children import Child
from prefect_trainer._remote.agent.loop import Connection, Loop
from prefect_trainer._remote.agent.supervisor import TIME_TO_DUMP
from prefect_trainer._remote.common import machine
from prefect_trainer._remote.protocol.frames import Dump
from prefect_trainer._remote.rank import hooks

LONGEST_DUMP = 200_000


class Stacks:
    def __init__(self, loop: Loop, folder: Path, children: list[Child], mask: Callable[[str], str]) -> None:
        self._folder, self._children, self._mask = folder / "stacks", children, mask
        self._loop = loop
        self._folder.mkdir()
        self._open: dict[tuple[int, int], IO[str]] = {}  # by rank and process
        self._asked: set[int] = set()
        self._texts: dict[IO[str], str] = {}
        self._waiting: list[Callable[[list[Dump]], None]] = []
        self._probes: dict[int, Connection] = {}  # of the processes that are in a group; see `rank.gil_probe`
        self._silent: set[int] = set()  # those whose probe has yet to answer

    def hold(self, rank: int, pid: int) -> None:
        """Open a process's file, so that it can still be read if the folder is cleaned away."""
        if (rank, pid) not in self._open:
            with suppress(OSError):
                self._open[rank, pid] = (self._folder / f"{rank}-{pid}").open(errors="replace")

    def hear_probe(self, pid: int, connection: Connection) -> None:
        self._probes[pid] = connection
        self._silent.discard(pid)

    def ask(self) -> None:
        living = {*machine.descendants(), *(child.pid for child in self._children if child.status is None)}
        for path in self._folder.glob("*-*"):
            rank, pid = map(int, path.name.split("-"))
            if pid in living:
                self.hold(rank, pid)
        self._asked = living & {pid for _, pid in self._open}
        self._texts.clear()
        for file in self._open.values():
            file.read()  # what came too late for an earlier request
        for pid in self._asked - self._probes.keys():
            machine.send_signal(pid, hooks.DUMP_SIGNAL)
        self._loop.within(TIME_TO_DUMP * 0.6, self._signal_the_silent)
        for pid in (self._asked & self._probes.keys()) - self._silent:
            self._silent.add(pid)
            self._probes[pid].send(b"?")

    def read(self) -> list[Dump]:
        """Return the stacks that were written since `ask`, with an entry for every rank."""
        dumps = [
            Dump(rank, pid, self._text(file), machine.state_of(pid), pid in self._probes, pid in self._silent)
            for (rank, pid), file in self._open.items()
            if pid in self._asked
        ]
        told = {dump.rank for dump in dumps}
        for child in self._children:
            if child.rank is not None and child.rank not in told:
                dumps.append(
                    Dump(child.rank, child.pid, "", machine.state_of(child.pid) if child.status is None else "X")
                )
        return dumps

    def share(self, answer: Callable[[list[Dump]], None]) -> None:
        """Ask for the stacks, and pass them to `answer` once the ranks have had time to write them.

        Callers that come meanwhile get the same stacks.
        """

        def finish() -> None:
            dumps = self.read()
            while self._waiting:
                self._waiting.pop()(dumps)

        if not self._waiting:
            self.ask()
            self._loop.within(TIME_TO_DUMP, finish)
        self._waiting.append(answer)

    def _signal_the_silent(self) -> None:
        for pid in self._silent & self._asked:
            machine.send_signal(pid, hooks.DUMP_SIGNAL)

    def _text(self, file: IO[str]) -> str:
        """Return a process's dump, masked. A long one is cut from the start, since the main thread comes last."""
        self._texts[file] = self._texts.get(file, "") + file.read()
        return self._mask(self._texts[file])[-LONGEST_DUMP:]
