"""Stands for a node's container on its host: it holds the GPUs' locks, passes signals on, and copies the output."""

from __future__ import annotations

import http.client
import json
import os
import signal
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from prefect_trainer.node.spec import KILL_NODE
from prefect_trainer.node.spool import Spool


class Container:
    """By the part of Docker's API that Podman has too."""

    def __init__(self, engine: str, name: str) -> None:
        self._engine, self._name = engine, name

    def ask(self, method: str, what: str) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("engine")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(self._engine)
        connection.request(method, f"/containers/{self._name}{what}", headers={"Connection": "close"})
        return connection.getresponse()

    def remove(self) -> None:
        with self.ask("DELETE", "?force=true&v=true") as answer:
            if answer.status >= 500:
                raise OSError(f"the container {self._name} could not be removed: {answer.read().decode()}")


def remove_helpers(engine: str, job: str) -> None:
    """Those that a launcher's death has left, as in the middle of an install."""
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
    state = {"ExitCode": 128 + signal.SIGKILL, "Running": True}
    # The log comes again from its start if the engine drops it. The watcher passes over frames that it has had.
    while state["Running"]:
        try:
            with container.ask("GET", "/logs?follow=true&stdout=true&stderr=true") as log:
                while log.status == 200 and len(header := log.read(8)) == 8:
                    spool.write(log.read(struct.unpack("!4xI", header)[0]))
                    spool.flush()
            with container.ask("GET", "/json") as answer:
                state = json.load(answer)["State"] if answer.status == 200 else {**state, "Running": False}
        except (OSError, ValueError, http.client.HTTPException):  # the engine is away
            threading.Event().wait(1)
        threading.Event().wait(0.05 if state["Running"] else 0)
    spool.close()
    if state.get("OOMKilled"):
        Path(f"{base}.out-of-memory").touch()
    with open(f"{base}.status", "r+") as file:  # in place, which a full disk allows
        file.write(f"{state['ExitCode']:3d}")
    os._exit(0)
