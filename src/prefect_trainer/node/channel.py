"""A process's line to its node's agent."""

from __future__ import annotations

import json
import os
import socket
import threading
from contextlib import suppress
from typing import Any

FOLDER = "TRAINER_NODE_FOLDER"  # private to one node: its socket, stop flag and stack dumps


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def plain(value: Any) -> Any:
    """The JSON form of what `json` does not know."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "numpy"):
        return value.numpy()
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    if isinstance(value, (set, frozenset, range)):
        return list(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


class _Channel:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()  # a signal handler may report too
        self.socket: socket.socket | None = None
        self.polls = False


_channel = _Channel()
_encode = json.JSONEncoder(default=plain).encode
os.register_at_fork(after_in_child=_channel.reset)


def send(kind: str, **fields: Any) -> None:
    folder = os.environ.get(FOLDER)
    if not folder:
        return
    line = _line(kind, fields)
    # With the agent gone, this process is about to be killed; an error here would only mislead.
    with _channel.lock, suppress(OSError):
        if _channel.socket is None:
            _channel.socket = socket.socket(socket.AF_UNIX)
            _channel.socket.connect(os.path.join(folder, "socket"))
        _channel.socket.sendall(line)


def ask(kind: str, **fields: Any) -> dict[str, Any]:
    """Send a request on a connection of its own, and wait for the answer. It is empty if no one can give one."""
    with socket.socket(socket.AF_UNIX) as agent, suppress(OSError):
        agent.settimeout(None)  # the script may have set a default
        agent.connect(os.path.join(os.environ[FOLDER], "socket"))
        agent.sendall(_line(kind, fields))
        with agent.makefile("rb") as answer:
            return dict(json.loads(answer.readline() or "{}"))
    return {}


def _line(kind: str, fields: dict[str, Any]) -> bytes:
    return _encode({"kind": kind, "rank": rank(), **fields}).encode() + b"\n"


def stop_requested() -> bool:
    folder = os.environ.get(FOLDER)
    if not folder:
        return False
    if not _channel.polls:
        _channel.polls = True
        send("polls")
    return os.access(os.path.join(folder, "stop"), os.F_OK)
