"""A process's connection to its node's agent."""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

FOLDER = "TRAINER_NODE_FOLDER"  # private to one node. Its name is that of the socket, and it holds stack dumps.
MASKED = "TRAINER_MASKED"  # the names of the variables that hold secrets
LONGEST_MESSAGE = 64 << 20


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def address(folder: str) -> str:
    """Return the address of the agent's socket.

    On Linux it is no file, so neither a long $TMPDIR nor a cleaner of old files can harm it.
    """
    return f"\0{os.path.basename(folder)}" if sys.platform == "linux" else os.path.join(folder, "socket")


def plain(value: Any) -> Any:
    """Convert a value that `json` does not know into one that it does."""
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
        self.stop_line: socket.socket | None = None


_channel = _Channel()
_encode = json.JSONEncoder(default=plain).encode
os.register_at_fork(after_in_child=_channel.reset)


def send(kind: str, **fields: Any) -> None:
    if not os.environ.get(FOLDER):
        return
    line = line_of(kind, fields)
    if len(line) > LONGEST_MESSAGE:
        line = line_of("notice", {"text": f"A {kind} was dropped: it was over {LONGEST_MESSAGE >> 20} MiB."})
    # With the agent gone, this process is about to be killed; an error here would only mislead.
    with _channel.lock, suppress(OSError):
        _channel.socket = _channel.socket or connect()
        _channel.socket.sendall(line)


def refuse(message: str) -> NoReturn:
    """End the job with a `setup` failure."""
    send("setup", message=message)
    time.sleep(60)  # the agent ends us; exiting now would race it with a plain failure
    sys.exit(message)


def ask(kind: str, **fields: Any) -> dict[str, Any]:
    """Send a request on a connection of its own, and wait for the answer. It is empty if no one can give one."""
    with suppress(OSError), connect() as agent:
        agent.sendall(line_of(kind, fields))
        with agent.makefile("rb") as answer:
            return dict(json.loads(answer.readline() or "{}"))
    return {}


def stop_requested() -> bool:
    """Return whether the job is to stop. The agent answers the first call with one byte, and hangs up for a stop."""
    with suppress(OSError):  # as a rule, because there is nothing to read
        if _channel.stop_line:
            return not _channel.stop_line.recv(1, socket.MSG_DONTWAIT)
        if os.environ.get(FOLDER):
            line = connect()
            line.sendall(line_of("polls", {}))
            is_stopping = not line.recv(1)
            _outlast_slurms_signal()
            _channel.stop_line = line
            return is_stopping
    return False


def _outlast_slurms_signal() -> None:
    """Under Slurm, make this process ignore SIGTERM, unless the script has a handler.

    Slurm signals every process of a job that it ends. One that polls hears of that from its agent, and can save.
    """
    import signal

    is_main = threading.current_thread() is threading.main_thread()
    if "SLURM_JOB_ID" in os.environ and is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        pid = os.getpid()  # a data loader's workers are forked with the handler, and are ended by this signal
        signal.signal(signal.SIGTERM, lambda *_: None if os.getpid() == pid else os._exit(0))


def connect() -> socket.socket:
    agent = socket.socket(socket.AF_UNIX)
    agent.settimeout(None)  # the script may have set a default
    agent.connect(address(os.environ[FOLDER]))
    return agent


def line_of(kind: str, fields: dict[str, Any]) -> bytes:
    return _encode({"kind": kind, "rank": rank(), **fields}).encode() + b"\n"
