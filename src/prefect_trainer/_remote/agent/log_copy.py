"""Copies a node's log lines into its output, where that is a disk which the watcher does not see."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from pathlib import Path

from prefect_trainer._remote.common.workdir import OUR_FOLDER
from prefect_trainer._remote.protocol import log_lines
from prefect_trainer._remote.protocol.frames import Frame, FrameWriter, Log, Stream
from prefect_trainer._remote.protocol.spec import NodeSpec

EVERY = 1
MOST_WAITING = 32 << 20


class CopyingFrameWriter(FrameWriter):
    """A `FrameWriter` that also appends the log lines to a file in the output.

    It does so from a thread, and drops what a slow or full disk does not take. The watcher has every line.
    """

    def __init__(self, stream: Stream, spec: NodeSpec, node: str) -> None:
        super().__init__(stream)
        self._node, self._path = node, Path(spec.output, OUR_FOLDER, spec.job, log_lines.log_name(spec.attempt, node))
        self._waiting, self._closed = bytearray(), threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def write(self, frame: Frame) -> None:
        super().write(frame)
        if isinstance(frame, Log) and len(self._waiting) < MOST_WAITING:
            source = log_lines.source_name(self._node, frame.rank)
            self._waiting += log_lines.format_lines(time.time(), source, frame.stream, frame.text)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2)

    def _work(self) -> None:
        while not self._closed.wait(EVERY):
            self._append()
        self._append()

    def _append(self) -> None:
        with suppress(OSError):
            if lines := bytes(self._waiting):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("ab", buffering=0) as file:
                    del self._waiting[: file.write(lines)]
