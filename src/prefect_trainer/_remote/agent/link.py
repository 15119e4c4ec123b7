"""The sockets between each supervisor and the head."""

from __future__ import annotations

import os
import re
import socket
import threading
import time
from collections.abc import Callable
from functools import partial

from prefect_trainer._remote.agent.head.head import Disconnected, Doubt
from prefect_trainer._remote.agent.heartbeat import Heartbeat
from prefect_trainer._remote.agent.loop import Connection, Fields, Loop, encode
from prefect_trainer._remote.agent.messages import Envelope, Join
from prefect_trainer._remote.common import gate
from prefect_trainer._remote.protocol.spec import HEAD, LINK_FD, NodeSpec


class HeadLink:
    """Node 0's end of the link. A connection counts once it has sent the gang's token, and a `Join`."""

    def __init__(
        self, loop: Loop, port: int, spec: NodeSpec, hear: Callable[[Envelope | Disconnected | Doubt], None]
    ) -> None:
        self._loop, self._hear, self._size = loop, hear, sum(group.nodes for group in spec.groups)
        self._heartbeat = Heartbeat(loop, spec.node_timeout, lambda exists: hear(Doubt(exists)))
        self._nodes: dict[Connection, int] = {}
        self._connections: dict[int, Connection] = {}
        self.listener = _listen(port)
        self._gate = gate.Gate(self.listener, spec.token)
        loop.watch(self._gate, self._accept)

    def send(self, node: int | None, envelope: Envelope) -> None:
        """Send a message to one node, or with None to all."""
        line = encode(envelope.fields())
        for number in self._connections if node is None else self._connections.keys() & {node}:
            self._connections[number].send(line)

    def _accept(self) -> None:
        for peer in self._gate.poll():
            Connection(self._loop, _tuned(peer), self._receive, self._closed)
        if self._gate.has_callers:
            self._loop.within(1, self._accept)

    def _receive(self, connection: Connection, fields: Fields) -> None:
        envelope = Envelope.parse(fields)
        if envelope and isinstance(envelope.message, Join) and envelope.sender in range(1, self._size):
            self._nodes[connection], self._connections[envelope.sender] = envelope.sender, connection
            self._heartbeat.add(connection)
        if envelope and connection in self._nodes:
            self._hear(envelope)

    def _closed(self, connection: Connection) -> None:
        node, was_silent = self._nodes.pop(connection, None), self._heartbeat.remove(connection)
        if node is not None and self._connections.get(node) is connection:
            del self._connections[node]
            self._hear(Disconnected(node, was_silent))


class MemberLink:
    """The end of the link on any node but node 0.

    `on_open` is given our own address on the way to the head. `on_close` is told whether the head fell silent. A head
    that `may_be_late` is not timed until it has answered.
    """

    def __init__(
        self,
        loop: Loop,
        head: tuple[str, int],
        token: str,
        timeout: float,
        on_open: Callable[[str], None],
        hear: Callable[[Envelope], None],
        on_close: Callable[[bool], None],
        may_be_late: bool,
    ) -> None:
        self._loop, self._head, self._on_open, self._hear, self._on_close = loop, head, on_open, hear, on_close
        self._token = token
        self._connection: Connection | None = None
        self.is_in_doubt = False  # the head has missed a few heartbeats
        self._heartbeat, self._may_be_late = (
            Heartbeat(loop, timeout, partial(setattr, self, "is_in_doubt")),
            may_be_late,
        )

    def connect(self, after: float = 0) -> None:
        """Connect to the head, retrying on a thread: the head may not exist yet, and looking up its name may block."""
        threading.Thread(target=self._knock, args=(after,), daemon=True).start()

    def send(self, envelope: Envelope) -> None:
        if self._connection:
            self._connection.send(encode(envelope.fields()))

    def _knock(self, pause: float) -> None:
        began = time.monotonic()
        while True:
            time.sleep(pause)
            try:
                peer = gate.connect(self._head, self._token, timeout=3)
                break
            except OSError:
                pause = min(0.02 + (time.monotonic() - began) / 20, 1)
        self._loop.soon(lambda: self._opened(peer))

    def _opened(self, peer: socket.socket) -> None:
        self._connection = Connection(self._loop, _tuned(peer), self._receive, self._closed)
        if not self._may_be_late:
            self._heartbeat.add(self._connection)
        self._on_open(peer.getsockname()[0])

    def _receive(self, connection: Connection, fields: Fields) -> None:
        if envelope := Envelope.parse(fields):
            self._heartbeat.add(connection)
            self._hear(envelope)

    def _closed(self, connection: Connection) -> None:
        self._connection = None
        self._on_close(self._heartbeat.remove(connection))


def _listen(port: int) -> socket.socket:
    if LINK_FD in os.environ:
        listener = socket.socket(fileno=int(os.environ.pop(LINK_FD)))
        listener.set_inheritable(False)
        return listener
    host = os.environ[HEAD].rpartition(":")[0]
    if re.fullmatch(r"[\d.]+", host):  # on a machine's own network. A name is a container's, which has one address.
        return socket.create_server((host, port), backlog=1024)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=1024)


def _tuned(peer: socket.socket) -> socket.socket:
    peer.settimeout(10)
    return peer
