"""Running a command in a container. Its streams take over the connection, which no HTTP library gives back."""

from __future__ import annotations

import json
import os
import re
import socket
import struct
from collections.abc import Callable
from http.client import parse_headers
from io import BufferedReader

from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

from prefect_trainer.engines.container.transport.api import Api, Refused
from prefect_trainer.local.console import Console
from prefect_trainer.spec.errors import EngineError


def visit(api: Api, container: str, argv_for: Callable[[str | None], list[str]], console: Console) -> int:
    """Run a Python command in a container, and return its exit code.

    `argv_for` is given the container's Python, unless an entry point has started that.
    """
    started_with = api.call("GET", f"/containers/{container}/json").json()["Path"]
    python = started_with if re.fullmatch(r"(.*/)?python[\d.]*", started_with) else None
    return execute(api, container, argv_for(python), console)


def execute(api: Api, container: str, argv: list[str], console: Console) -> int:
    """Run a command in a container, and return its exit code."""
    streams = {"AttachStdin": console.stdin is not None, "AttachStdout": True, "AttachStderr": True}
    request = {"Cmd": argv, "Tty": console.is_terminal, **streams}
    path = f"/exec/{api.call('POST', f'/containers/{container}/exec', request).json()['Id']}"
    with api.reaching():
        link = api.dial()

    def send(data: bytes) -> None:
        if data:
            link.sendall(data)
        else:
            socket.socket.shutdown(link, socket.SHUT_WR)  # TLS's own would end reading too

    def resize(size: os.terminal_size) -> None:
        api.call("POST", f"{path}/resize", params={"h": size.lines, "w": size.columns})

    with link, link.makefile("rb") as output:
        with api.reaching():
            _start(api, link, output, path, console.is_terminal)
        with console.attached(send, resize):
            while piece := _read(api, output, console.is_terminal):
                console.write(*piece)
    ask = Retrying(
        retry=retry_if_result(lambda state: state["Running"]),
        wait=wait_fixed(0.05),
        stop=stop_after_delay(10),
        retry_error_callback=lambda _: None,
    )
    if not (state := ask(lambda: api.call("GET", f"{path}/json").json())):
        raise EngineError(f"{api.name} closed the connection while the command still ran.")
    return int(state["ExitCode"])


def _start(api: Api, link: socket.socket, output: BufferedReader, path: str, is_terminal: bool) -> None:
    body = json.dumps({"Detach": False, "Tty": is_terminal})
    headers = "Host: engine\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Type: application/json"
    link.sendall(
        f"POST {api.prefix}{path}/start HTTP/1.1\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    status, answer = output.readline().split()[1:2], parse_headers(output)
    if status not in ([b"101"], [b"200"]):
        message = output.read(int(answer.get("Content-Length", 0))).decode(errors="replace")
        raise Refused(
            int(status[0]) if status else 500, f"{api.name}: {message.strip() or 'the command did not start'}"
        )
    link.settimeout(None)


def _read(api: Api, output: BufferedReader, is_terminal: bool) -> tuple[int, bytes] | None:
    """Read the next piece of output as a channel and its bytes. A terminal has only one channel, and so no headers."""
    with api.reaching():
        try:
            if is_terminal:
                return (1, data) if (data := output.read1(1 << 16)) else None
            if len(header := output.read(8)) < 8:
                return None
        except ConnectionResetError:  # the command has left some of its input unread
            return None
        channel, size = struct.unpack(">B3xI", header)
        return channel, output.read(size)
