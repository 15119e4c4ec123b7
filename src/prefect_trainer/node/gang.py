"""The link among a job's supervisors, so that a gang starts and stops as one even when no one watches."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from prefect_trainer.node.loop import Connection, Loop, Message
from prefect_trainer.node.protocol import LINK_FD
from prefect_trainer.node.topology import Topology


class Head:
    """Node 0. It says `start` when all have joined and `finish` when all are done, and relays the rest."""

    def __init__(self, loop: Loop, topology: Topology, port: int, hear: Callable[[Message], None]) -> None:
        self._loop, self._topology, self._hear = loop, topology, hear
        self._members: dict[Connection, int] = {}
        self._ports = {0: port}
        self._done: set[int] = set()
        self._working = {node.number for node in topology.nodes if not node.service}
        if LINK_FD in os.environ:
            self._listener = socket.socket(fileno=int(os.environ.pop(LINK_FD)))
            self._listener.set_inheritable(False)
        else:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            address = ("", topology.spec["port"])
            self._listener = socket.create_server(address, family=family, dualstack_ipv6=both, backlog=1024)
        loop.watch(self._listener, self._accept)
        loop.soon(self._start_if_whole)

    def missing(self) -> list[str]:
        return [node.name for node in self._topology.nodes if node.number not in self._ports]

    def all_done(self) -> bool:
        return self._working <= self._done

    def tell(self, kind: str, **fields: Any) -> None:
        self._route(0, {"kind": kind, **fields})

    def _accept(self) -> None:
        Connection(self._loop, _tuned(self._listener.accept()[0]), self._receive, self._closed)

    def _receive(self, connection: Connection, message: Message) -> None:
        if connection in self._members:
            self._route(self._members[connection], message)
        elif message["kind"] == "join" and message.get("token") == self._topology.spec["token"]:
            self._members[connection] = message["node"]
            self._ports[message["node"]] = message["port"]
            self._start_if_whole()

    def _start_if_whole(self) -> None:
        if not self.missing():
            self.tell("start", ports=[self._ports[node.number] for node in self._topology.nodes])

    def _route(self, sender: int, message: Message) -> None:
        if message["kind"] == "done":
            self._done.add(sender)
            if self.all_done():
                self.tell("finish")
            return
        if message["kind"] != "active":
            for connection in self._members:
                connection.send(**message)
        self._hear(message)

    def _closed(self, connection: Connection) -> None:
        node = self._members.pop(connection, None)
        if node is not None and node not in self._done:
            self.tell("lost", node=node)
            self._route(node, {"kind": "done"})


class Member:
    """Any other node. It knocks until the head answers."""

    def __init__(self, loop: Loop, topology: Topology, port: int, hear: Callable[[Message], None]) -> None:
        self._loop, self._topology, self._port, self._hear = loop, topology, port, hear
        self._head: Connection | None = None
        threading.Thread(target=self._knock, daemon=True).start()

    def missing(self) -> list[str]:
        return ["the other nodes" if self._head else self._topology.nodes[0].name]

    def tell(self, kind: str, **fields: Any) -> None:
        if self._head:
            self._head.send(kind, **fields)

    def _knock(self) -> None:
        began = time.monotonic()
        while True:
            try:
                peer = socket.create_connection((self._topology.nodes[0].host, self._topology.spec["port"]), timeout=3)
            except OSError:
                time.sleep(min(0.02 + (time.monotonic() - began) / 20, 1))
            else:
                self._loop.soon(lambda: self._join(peer))  # noqa: B023 - the loop ends here
                return

    def _join(self, peer: socket.socket) -> None:
        self._head = Connection(
            self._loop,
            _tuned(peer),
            lambda _, message: self._hear(message),
            lambda _: self._hear({"kind": "lost", "node": 0}),
        )
        self._head.send("join", node=self._topology.me.number, port=self._port, token=self._topology.spec["token"])


def _tuned(peer: socket.socket) -> socket.socket:
    """A machine that loses power sends no goodbye; keep-alives notice it within a minute."""
    peer.settimeout(10)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 4), ("TCP_USER_TIMEOUT", 60_000)):
        if hasattr(socket, name):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return peer
