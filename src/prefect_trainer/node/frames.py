"""What a node tells its watcher: numbered frames on its standard output, one to a line.

A line is `@prefect-trainer/1 NUMBER JSON`. The JSON has `kind`, `time` and the fields of the class of that name. Only
the agent writes there, so a job's own output cannot forge a frame.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal, Union

PREFIX = b"@prefect-trainer/1 "

Outcome = Literal["succeeded", "failed", "aborted", "lost", "stopped", "timeout", "stalled", "setup"]

# What an innocent rank raises when another has died. A script may use any library under any launcher.
_PEER_ERROR = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe.*(gloo|c10d)|gloo.*Broken pipe|remote process exited"
    r"|ncclRemoteError|failed to recv, got 0 bytes|DistNetworkError|Connection was likely closed|Socket closed"
    r"|gloo.*(Read error|Connection refused|connectFullMesh)|GetKeyValue.*UNAVAILABLE|another task died"
    r"|\[(allreduce|allgather|broadcast)\.cc:\d+\|.*failed|Poll error condition",  # XGBoost
    re.IGNORECASE,
)


@dataclass
class Hello:
    """The agent runs."""

    checkpoint: str | None = None  # only from a node of format 1, which chose its own


@dataclass
class Started:
    """The round has begun, from this checkpoint and with these GPUs on this node."""

    checkpoint: str | None = None
    gpus: list[str] = field(default_factory=list)


@dataclass
class Log:
    """Whole lines. `rank` is None for the launcher's helper."""

    rank: int | None
    stream: str
    text: str


@dataclass
class Report:
    """What a rank gave to `node.report`. The watcher fills in the attempt."""

    rank: int
    time: float
    step: Any
    total: Any
    metrics: dict[str, Any]
    attempt: int = 0


@dataclass
class Reports:
    reports: list[Report]


@dataclass
class Saved:
    """The head has committed a checkpoint."""

    name: str
    step: int


@dataclass
class Notice:
    """A warning for the user."""

    text: str


@dataclass
class Stopping:
    """The grace period has begun."""


@dataclass
class Leaving:
    """The node has ended. Its last frame follows once its processes are gone, which can take a while."""


@dataclass
class Fault:
    """A process that ended badly. `rank` is None for the launcher's helper."""

    rank: int | None
    time: float
    status: int  # an exit code, or minus a signal's number
    message: str = ""
    traceback: str = ""
    last_lines: list[str] = field(default_factory=list)
    out_of_memory: bool = False

    def follows_a_peer(self) -> bool:
        return bool(_PEER_ERROR.search(self.message or "\n".join(self.last_lines)))


@dataclass
class Exit:
    """The last frame. It repeats the node's whole final state, because engines rotate logs."""

    outcome: Outcome
    exit_code: int = 1
    message: str = ""
    transient: bool = False  # of a `setup` fault: another attempt may not meet it
    gave_up_waiting: bool = False  # of a `setup` fault: it may only follow from another node's
    signalled: bool = False  # this node, and not only a peer, got a SIGTERM
    lost: int | None = None  # the node that the gang lost contact with
    faults: list[Fault] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)  # by rank
    metrics: dict[str, Any] = field(default_factory=dict)
    checkpoint: str | None = None  # the newest, from the head
    stacks: str = ""


Frame = Union[Hello, Started, Log, Reports, Saved, Notice, Stopping, Leaving, Exit]


def kind_of(frame_type: type) -> str:
    return frame_type.__name__.lower()


class FrameWriter:
    def __init__(self, stream: BinaryIO, clock: Callable[[], float] = time.time) -> None:
        self._stream, self._clock = stream, clock
        self._number = 0

    def write(self, frame: Frame) -> None:
        self._number += 1
        fields = {"kind": kind_of(type(frame)), "time": self._clock(), **vars(frame)}
        body = json.dumps(fields, separators=(",", ":"), default=vars)
        self._stream.write(b"%s%d %s\n" % (PREFIX, self._number, body.encode()))

    def flush(self) -> None:
        self._stream.flush()
