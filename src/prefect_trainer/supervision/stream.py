"""From a node's output to typed frames, with none lost or repeated when the stream is opened again."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from prefect_trainer._remote.protocol import frames
from prefect_trainer.state import format_1
from prefect_trainer.state.progress import NodeProgress

_PARSERS: dict[str, TypeAdapter[Any]] = {frames.kind_of(kind): TypeAdapter(kind) for kind in get_args(frames.Frame)}


# A frame's lines, or any one line.
_ITEM = re.compile(rb"(([\dT:.-]{26})Z #(\d{1,15}) \[(?:rank (\d{1,9})|launcher)( stderr)?\] ).*\n(?:\1.*\n)*|.*\n")


@dataclass(frozen=True)
class Framed:
    """A frame from a node, with its number and time.

    `frame` is None for one that we do not know, or that does not hold what its kind should. A frame of many lines may
    come in pieces. `last_line` is the number of this piece's last, counted from 0.
    """

    number: int
    time: float
    frame: frames.Frame | None
    last_line: int = 0


Item = Framed | str  # text is a line that the agent did not write, such as the banner of an image's entry point


def _parse(found: re.Match[bytes]) -> Item:
    start, stamp, number, rank, is_error = found.groups()
    if not start:
        return _parse_line(found[0][:-1])
    text = found[0][len(start) : -1].replace(b"\n" + start, b"\n").decode(errors="replace")
    try:
        when = datetime.fromisoformat(f"{stamp.decode()}+00:00").timestamp()
    except ValueError:
        return text
    log = frames.Log(int(rank) if rank else None, "stderr" if is_error else "stdout", text)
    return Framed(int(number), when, log, text.count("\n"))


def _parse_line(line: bytes) -> Item:
    before, prefix, rest = line.partition(frames.PREFIX)
    number, _, body = rest.partition(b" ")
    try:
        # Only the first frame can follow a banner that lacks its line's end. Any other would be a job's own text.
        fields = json.loads(body) if prefix and (not before or number == b"1") else {}
        return Framed(int(number), float(fields["time"]), _typed(fields["kind"], fields))
    except (ValueError, KeyError, TypeError, RecursionError):
        return line.decode(errors="replace").rstrip("\r")


def _typed(kind: str, fields: dict[str, Any]) -> frames.Frame | None:
    try:
        frame: frames.Frame = _PARSERS[kind].validate_python(format_1.exit_report(fields) if kind == "exit" else fields)
    except (KeyError, ValidationError):
        return None
    if isinstance(frame, frames.Notice):
        frame.text = _showable(frame.text)
    elif isinstance(frame, frames.Exit):
        frame.message = _showable(frame.message)
        for fault in frame.faults:
            fault.message, fault.traceback = _showable(fault.message), _showable(fault.traceback)
    return frame


def _showable(text: str) -> str:
    """Escape surrogates, which no log or API takes. An error about a file name that is not UTF-8 holds them."""
    return text.encode(errors="backslashreplace").decode()


def joined(items: list[Item]) -> list[Item]:
    """Join the pieces of each frame among a node's items."""
    whole: list[Item] = []
    for item in items:
        match whole[-1:], item:
            case [Framed(number, _, frames.Log() as start)], Framed(frame=frames.Log() as rest) if (
                item.number == number
            ):
                whole[-1] = replace(item, frame=replace(rest, text=f"{start.text}\n{rest.text}"))
            case _:
                whole.append(item)
    return whole


class Cursor:
    """How far a node's output has been read. With `attempt`, it ends where that does, though the node may go on."""

    def __init__(self, start: NodeProgress, attempt: int | None = None) -> None:
        self.time, self._attempt = start.time, attempt
        self.position = (start.frame, start.later_lines)
        self.has_ended = False  # the node's last frame has come
        self.reopen()

    def reopen(self) -> None:
        """Prepare for a new stream, whose bytes may start anywhere before our position."""
        self._here, self._partial = (0, 0), bytearray()

    def feed(self, chunk: bytes) -> list[Item]:
        """Parse a chunk of output, and return the items that are new."""
        self._partial += chunk
        if b"\n" not in chunk:
            return []
        end = self._partial.rindex(b"\n") + 1
        lines, self._partial = bytes(self._partial[:end]), self._partial[end:]
        return [new for found in _ITEM.finditer(lines) if (new := self._advance(_parse(found))) is not None]

    def _advance(self, item: Item) -> Item | None:
        """Move past an item, and return the part of it that is new, if any."""
        frame, line = self._here
        if not isinstance(item, Framed):
            self._here = (frame, line + 1)
        else:
            if item.number == frame:
                item = replace(item, last_line=line + 1 + item.last_line)
            self._here = (item.number, item.last_line)
        if self._here <= self.position or (self.has_ended and self._attempt):
            return None
        if isinstance(item, Framed):
            if isinstance(item.frame, frames.Log) and item.number == self.position[0]:
                new = item.frame.text.split("\n")[self.position[1] - item.last_line :]
                item = replace(item, frame=replace(item.frame, text="\n".join(new)))
            self.time = item.time
            if isinstance(item.frame, frames.Exit | frames.Hello):
                self.has_ended = self._is_end(item.frame)
        self.position = self._here
        return item

    def _is_end(self, frame: frames.Exit | frames.Hello) -> bool:
        if self._attempt and frame.attempt and frame.attempt != self._attempt:
            return frame.attempt > self._attempt
        return isinstance(frame, frames.Exit)
