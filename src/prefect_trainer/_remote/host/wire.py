"""Many calls at once over one connection. Each has a stream of bytes both ways, and ends with a result in JSON."""

from __future__ import annotations

import io
import itertools
import json
import queue
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

CHUNK, WINDOW = 1 << 18, 16  # so one slow reader holds up no other stream, and needs little memory
_HEADER = struct.Struct("!IBI")
_CALL, _DATA, _TAKEN, _NO_MORE, _END, _PING = range(6)


class Stream(io.RawIOBase):
    def __init__(self, wire: Wire, number: int) -> None:
        self._wire, self._number = wire, number
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._rest, self._window = b"", threading.Semaphore(WINDOW)
        self._result: dict[str, Any] | None = None
        self.has_ended = threading.Event()  # the other side has gone, or has given its result

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def receive(self) -> bytes:
        """Return the next chunk as it was sent, or empty bytes at the end."""
        if chunk := self._chunks.get():
            self._wire.send(self._number, _TAKEN)
        else:
            self._chunks.put(b"")
        return chunk

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or self.receive()
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def write(self, data: Any) -> int:
        for start in range(0, len(data), CHUNK):
            self._window.acquire()
            if self.has_ended.is_set():
                self._window.release()
                raise BrokenPipeError("the other side reads no more")
            self._wire.send(self._number, _DATA, bytes(data[start : start + CHUNK]))
        return len(data)

    def send_no_more(self) -> None:
        self._wire.send(self._number, _NO_MORE)

    def end(self, result: dict[str, Any] | None = None) -> None:
        if self._wire.streams.pop(self._number, None):
            self._wire.send(self._number, _END, json.dumps(result).encode())
        self.take(_END, b"null")

    def result(self, timeout: float | None = None) -> dict[str, Any] | None:
        """Wait for the call's result. Return None if the connection broke, or the time ran out."""
        self.has_ended.wait(timeout)
        return self._result

    def take(self, kind: int, body: bytes) -> None:
        if kind == _END and not self.has_ended.is_set():
            self._result = json.loads(body)
            self.has_ended.set()
        if kind in (_TAKEN, _END):
            self._window.release()
        if kind != _TAKEN:
            self._chunks.put(body if kind == _DATA else b"")


class Wire:
    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._source, self._sink = source, sink
        self._numbers = itertools.count(1)
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.streams: dict[int, Stream] = {}
        self.heard_at, self.is_closed = time.monotonic(), False
        threading.Thread(target=self._write, daemon=True).start()

    def call(self, request: dict[str, Any]) -> Stream:
        number = next(self._numbers)
        stream = self.streams[number] = Stream(self, number)
        self.send(number, _CALL, json.dumps(request).encode())
        if self.is_closed:
            stream.end()
        return stream

    def ping(self) -> None:
        self.send(0, _PING)

    def send(self, number: int, kind: int, body: bytes = b"") -> None:
        """Queue a message for sending. It never blocks, even if the other machine is gone."""
        self._outbox.put(_HEADER.pack(number, kind, len(body)) + body)

    def listen(self, on_call: Callable[[Stream, dict[str, Any]], None] | None = None) -> None:
        """Read and dispatch messages until the connection ends. The side that takes calls answers pings."""
        with suppress(OSError, ValueError, struct.error):
            while True:
                number, kind, length = _HEADER.unpack(self._source.read(_HEADER.size))
                body, self.heard_at = self._source.read(length), time.monotonic()
                if len(body) < length:
                    break
                if on_call and kind == _PING:
                    self.ping()
                elif on_call and kind == _CALL:
                    self.streams[number] = Stream(self, number)
                    on_call(self.streams[number], json.loads(body))
                elif stream := self.streams.pop(number, None) if kind == _END else self.streams.get(number):
                    stream.take(kind, body)
        self.close()

    def close(self) -> None:
        self.is_closed = True
        for stream in list(self.streams.values()):
            stream.end()
        self._outbox.put(b"")

    def _write(self) -> None:
        with suppress(OSError, ValueError), self._sink:
            while frame := self._outbox.get():
                self._sink.write(frame)
                self._sink.flush()
