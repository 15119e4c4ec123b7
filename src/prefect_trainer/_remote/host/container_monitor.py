"""Stands for a node's container on its host: it holds the GPUs' locks, passes signals on, and copies the output."""

from __future__ import annotations

import http.client
import json
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from prefect_trainer._remote.common.spool import Spool
from prefect_trainer._remote.protocol.spec import KILL_NODE

# From 0.25 s after a container's exit, Podman drops lines at random from a followed log that is behind.
TRUSTED_FOR = 0.2  # seconds for which such a log is complete, after its container was seen to run


class Container:
    """A container, reached through the part of Docker's API that Podman has too."""

    def __init__(self, engine: str, name: str) -> None:
        self._engine, self._name = engine, name
        self.is_on_podman = False  # known from the first answer

    def ask(self, method: str, what: str) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("engine")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(self._engine)
        connection.request(method, f"/containers/{self._name}{what}", headers={"Connection": "close"})
        answer = connection.getresponse()
        self.is_on_podman |= "Libpod-API-Version" in answer.headers
        return answer

    def state(self) -> dict[str, Any]:
        with self.ask("GET", "/json") as answer:
            return json.load(answer)["State"] if answer.status == 200 else {"Running": False}

    def log(self, follow: bool) -> Iterator[bytes]:
        """Yield the container's log from its start, with no line left out. If it is followed, it may end early."""
        seen_at = -TRUSTED_FOR
        with self.ask("GET", f"/logs?follow={str(follow).lower()}&stdout=true&stderr=true") as log:
            while log.status == 200 and len(header := log.read(8)) == 8:
                chunk = log.read(struct.unpack("!4xI", header)[0])
                if follow and self.is_on_podman and time.monotonic() - seen_at > TRUSTED_FOR:
                    seen_at = time.monotonic()
                    if not self.state()["Running"]:
                        return
                yield chunk

    def remove(self) -> None:
        with self.ask("DELETE", "?force=true&v=true") as answer:
            if answer.status >= 500:
                raise OSError(f"the container {self._name} could not be removed: {answer.read().decode()}")


class LogCopy:
    """Copies a container's log into the spool.

    A log comes from its start each time that it is opened, so what the spool already has is skipped.
    """

    def __init__(self, spool: Spool) -> None:
        self._spool, self._start, self._size = spool, b"", 0

    def add(self, log: Iterator[bytes]) -> None:
        position = 0
        for chunk in log:
            if not position and chunk != self._start:
                # The engine has cut a long log, so its start has moved. The watcher skips frames that it has had.
                self._start, self._size = chunk, 0
            if new := chunk[max(self._size - position, 0) :]:
                self._size += len(new)
                self._spool.write(new)
                self._spool.flush()
            position += len(chunk)


def remove_helpers(engine: str, job: str) -> None:
    """Remove the helper containers that a client has left by dying, as in the middle of an install."""
    filters = quote(json.dumps({"label": [f"prefect-trainer.job={job}", "prefect-trainer.part=helper"]}))
    with suppress(OSError), Container(engine, "json").ask("GET", f"?all=true&filters={filters}") as answer:
        for each in json.load(answer) if answer.status == 200 else ():
            Container(engine, each["Id"]).remove()


def main(base: str) -> None:
    container, spool = Container(*json.loads(Path(f"{base}.container").read_bytes())), Spool(Path(f"{base}.out"))

    def send(name: str) -> None:
        with suppress(OSError, http.client.HTTPException):
            container.ask("POST", f"/kill?signal={name}").close()

    for number, name in ((signal.SIGTERM, "SIGTERM"), (KILL_NODE, "SIGKILL")):
        signal.signal(number, lambda *_, name=name: threading.Thread(target=send, args=(name,)).start())
    state, copy = {"ExitCode": 128 + signal.SIGKILL, "Running": True}, LogCopy(spool)
    while state["Running"]:
        try:
            copy.add(container.log(follow=True))
            now = container.state()
            if container.is_on_podman and not now["Running"]:
                copy.add(container.log(follow=False))
            state.update(now)
        except (OSError, ValueError, http.client.HTTPException):  # the engine is away
            threading.Event().wait(1)
        threading.Event().wait(0.05 if state["Running"] else 0)
    spool.close()
    if state.get("OOMKilled"):
        Path(f"{base}.out-of-memory").touch()
    with open(f"{base}.status", "r+") as file:  # in place, which a full disk allows
        file.write(f"{state['ExitCode']:3d}")
    os._exit(0)
