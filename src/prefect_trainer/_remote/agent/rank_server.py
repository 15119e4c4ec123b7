"""The agent's end of `channel`, and of `exec_client`."""

from __future__ import annotations

import os
import socket
import struct
import sys
from collections.abc import Callable
from pathlib import Path

from prefect_trainer._remote.agent import exec_client
from prefect_trainer._remote.agent.loop import Connection, Fields, Loop
from prefect_trainer._remote.common.text import is_deeper
from prefect_trainer._remote.rank import channel

DEEPEST = 200  # JSON that is nested deeper overflows the stack of whoever stores it


class RankServer:
    def __init__(self, loop: Loop, folder: Path, hear: Callable[[Connection, str, Fields], None]) -> None:
        self._loop, self._hear = loop, hear
        self._stop_lines: set[Connection] = set()
        self._is_stopping = False
        self._listen(channel.address(str(folder)))
        if sys.platform == "linux":
            self._listen(exec_client.address())

    def say_stop(self) -> None:
        """Make `should_stop` return True in the ranks."""
        self._is_stopping = True
        for line in self._stop_lines:
            line.hang_up()

    def _listen(self, address: str) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(address)
        listener.listen(1024)
        self._loop.watch(listener, lambda: self._accept(listener))

    def _accept(self, listener: socket.socket) -> None:
        peer = listener.accept()[0]
        if is_ours(peer):
            Connection(self._loop, peer, self._receive, self._stop_lines.discard)
        else:
            peer.close()

    def _receive(self, connection: Connection, fields: Fields) -> None:
        kind = fields.pop("kind")
        if kind == "polls" and self._is_stopping:
            connection.hang_up()
        elif kind == "polls":
            self._stop_lines.add(connection)
            connection.send(b".")
        elif is_deeper(fields, DEEPEST):
            kind, fields = "notice", {"text": f"A {kind} was dropped: it was nested over {DEEPEST} deep."}
        self._hear(connection, kind, fields)


def is_ours(peer: socket.socket) -> bool:
    """Return whether the peer runs as our user or as root.

    An abstract socket has no permissions, so any user of the machine can connect.
    """
    if sys.platform != "linux":
        return True
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user in (os.getuid(), 0)
