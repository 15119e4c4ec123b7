"""What a node is told, and what it says.

A node gets a `NodeSpec` in one variable. It answers on its standard output in numbered frames, one to a line:
`@prefect-trainer/1 NUMBER JSON`. Only the supervisor writes there, so a job's own output cannot forge a frame.

| kind | fields |
| --- | --- |
| `hello` | `checkpoint`: the one pinned for this attempt |
| `started` | all nodes have met |
| `log` | `rank`, `stream`, `text`: whole lines |
| `reports` | `reports`: what ranks gave to `node.report` |
| `saving`, `saved` | `name`; `rank` and `writers`, or `step` |
| `stopping` | the grace period has begun |
| `exit` | the node's whole final state, as engines rotate logs: see `Exit` |
"""

from __future__ import annotations

import json
import re
import time
from typing import Any, BinaryIO, Literal, TypedDict

SPEC = "TRAINER_NODE_SPEC"
ROLE_RANK = "TRAINER_ROLE_RANK"
LINK_FD = "TRAINER_LINK_FD"
PREFIX = b"@prefect-trainer/1 "

Outcome = Literal["succeeded", "failed", "aborted", "lost", "stopped", "timeout", "stalled", "setup"]

# What an innocent rank raises when another has died.
_PEER_ERROR = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe.*(gloo|c10d)|gloo.*Broken pipe|remote process exited"
    r"|ncclRemoteError|failed to recv, got 0 bytes|DistNetworkError|Connection was likely closed|Socket closed"
    r"|gloo.*(Read error|Connection refused|connectFullMesh)|GetKeyValue.*UNAVAILABLE|another task died"
    r"|\[(allreduce|allgather|broadcast)\.cc:\d+\|.*failed|Poll error condition",  # XGBoost
    re.IGNORECASE,
)


class Group(TypedDict):
    role: str
    nodes: int
    processes: int
    service: bool
    per_process: bool  # False for a command, which runs once on each node


class NodeSpec(TypedDict):
    job: str
    attempt: int
    token: str  # tells our gang from a stranger on the same port
    role: str
    groups: list[Group]
    launcher: str
    hosts: str  # a node's address, with {role} and {index} to fill in
    port: int  # the head's supervisor
    output: str
    work: str
    inputs: dict[str, str]
    expand: list[str]  # variables that may hold ${TRAINER_...}
    secrets: list[str]  # variables whose values are masked
    gpus: list[str]  # the UUIDs that this node must see
    cpus: float | None
    neighbours: int  # how many of the job's nodes share this machine's CPUs
    time_left: float | None
    start_timeout: float
    stall_timeout: float | None
    grace_period: float
    keep_checkpoints: str


class Fault(TypedDict):
    """A process that ended badly. `rank` is None for the launcher."""

    rank: int | None
    time: float
    status: int  # an exit code, or minus a signal's number
    message: str
    traceback: str
    last_lines: list[str]
    out_of_memory: bool


class Exit(TypedDict):
    outcome: Outcome
    message: str
    passing: bool  # of a `setup` fault: another attempt may not meet it
    signalled: bool  # this node, and not only a peer, got a SIGTERM
    faults: list[Fault]
    exit_code: int
    values: list[Any]  # by rank
    metrics: dict[str, Any]
    checkpoint: str | None
    stacks: str


def follows_a_peer(fault: Fault) -> bool:
    return bool(_PEER_ERROR.search(fault["message"] or "\n".join(fault["last_lines"])))


class FrameWriter:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._number = 0

    def write(self, kind: str, **fields: Any) -> None:
        self._number += 1
        body = json.dumps({"kind": kind, "time": time.time(), **fields}, separators=(",", ":"))
        self._stream.write(b"%s%d %s\n" % (PREFIX, self._number, body.encode()))

    def flush(self) -> None:
        self._stream.flush()


def read_frame(line: bytes) -> tuple[int, dict[str, Any]] | None:
    """None for a line that the supervisor did not write, such as the banner of an image's entry point."""
    start = line.find(PREFIX)
    if start < 0:
        return None
    number, _, body = line[start + len(PREFIX) :].partition(b" ")
    try:
        frame = json.loads(body)
        return (int(number), frame) if isinstance(frame, dict) and {"kind", "time"} <= frame.keys() else None
    except ValueError:
        return None
