"""Authentication for our TCP ports. A caller's first bytes are the job's token, and until then it costs little."""

from __future__ import annotations

import hmac
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

TOKEN_TIMEOUT = 5
MOST_WAITING = 256  # then the oldest is dropped


def connect(address: tuple[str, int], token: str, timeout: float) -> socket.socket:
    peer = socket.create_connection(address, timeout)
    try:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.sendall(token.encode())
    except OSError:
        peer.close()
        raise
    return peer


class Gate:
    """Accepts connections, and gives those that have sent the token. An event loop can wait on it as on a file."""

    def __init__(self, listener: socket.socket, token: str) -> None:
        self.listener, self._token = listener, token.encode()
        self._waiting: dict[socket.socket, tuple[float, bytearray]] = {}  # with each one's deadline and bytes so far
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        listener.setblocking(False)

    @property
    def has_callers(self) -> bool:
        return bool(self._waiting)

    def fileno(self) -> int:
        return int(self._selector.fileno())  # type: ignore[attr-defined,unused-ignore]

    def poll(self, timeout: float = 0) -> list[socket.socket]:
        ready = [key.fileobj for key, _ in self._selector.select(timeout)]
        admitted = [peer for peer in list(self._waiting) if peer in ready and self._read(peer)]
        if self.listener in ready:
            with suppress(OSError):  # it has hung up already, or we have no descriptor left
                peer = self.listener.accept()[0]
                peer.setblocking(False)
                self._waiting[peer] = time.monotonic() + TOKEN_TIMEOUT, bytearray()
                self._selector.register(peer, selectors.EVENT_READ)
        for peer, (deadline, _) in list(self._waiting.items()):
            if time.monotonic() > deadline or len(self._waiting) > MOST_WAITING:
                self._forget(peer).close()
        return admitted

    def __iter__(self) -> Iterator[socket.socket]:
        while True:
            yield from self.poll(1)

    def close(self) -> None:
        self._selector.close()
        for each in (self.listener, *self._waiting):
            each.close()

    def _read(self, peer: socket.socket) -> bool:
        """Read more of a caller's token, and return whether the caller is admitted.

        No byte beyond the token is read.
        """
        given = self._waiting[peer][1]
        try:
            data = peer.recv(len(self._token) - len(given))
        except OSError:
            data = b""
        given += data
        if data and len(given) < len(self._token):
            return False
        self._forget(peer)
        if not hmac.compare_digest(given, self._token):
            peer.close()
            return False
        peer.setblocking(True)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return True

    def _forget(self, peer: socket.socket) -> socket.socket:
        self._selector.unregister(peer)
        del self._waiting[peer]
        return peer
