"""From a node's output to typed frames, with none lost or repeated when the stream is opened again."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from prefect_trainer.node import frames
from prefect_trainer.storage import format_1
from prefect_trainer.storage.progress import NodeProgress

_PARSERS: dict[str, TypeAdapter[Any]] = {frames.kind_of(kind): TypeAdapter(kind) for kind in get_args(frames.Frame)}


@dataclass(frozen=True)
class Framed:
    """`frame` is None for one that we do not know, or that does not hold what its kind should."""

    number: int
    time: float
    frame: frames.Frame | None


Item = Framed | str  # text is a line that the agent did not write, such as the banner of an image's entry point


def parse(line: bytes) -> Item:
    _, prefix, rest = line.partition(frames.PREFIX)
    number, _, body = rest.partition(b" ")
    try:
        fields = json.loads(body) if prefix else {}
        return Framed(int(number), float(fields["time"]), _typed(fields["kind"], fields))
    except (ValueError, KeyError, TypeError):
        return line.decode(errors="replace").rstrip("\r")


def _typed(kind: str, fields: dict[str, Any]) -> frames.Frame | None:
    try:
        frame: frames.Frame = _PARSERS[kind].validate_python(format_1.exit_report(fields) if kind == "exit" else fields)
    except (KeyError, ValidationError):
        return None
    return frame


class Cursor:
    """How far a node's output has been read."""

    def __init__(self, start: NodeProgress) -> None:
        self.time = start.time
        self.position = (start.frame, start.unframed_lines)
        self.has_ended = False  # the node's last frame has come
        self.reopen()

    def reopen(self) -> None:
        """The bytes that follow start anywhere before our position."""
        self._here, self._partial = (0, 0), bytearray()

    def feed(self, chunk: bytes) -> list[Item]:
        """The items that are new."""
        self._partial += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        items = []
        for item in (parse(bytes(line)) for line in lines):
            self._here = (item.number, 0) if isinstance(item, Framed) else (self._here[0], self._here[1] + 1)
            if self._here > self.position:
                self.position = self._here
                items.append(item)
                if isinstance(item, Framed):
                    self.time, self.has_ended = item.time, self.has_ended or isinstance(item.frame, frames.Exit)
        return items
