"""Running a command in a pod, over the API server's WebSocket."""

from __future__ import annotations

import json
import os
from contextlib import closing
from urllib.parse import urlencode

from prefect_trainer.engines.kubernetes.api import Api, Refused
from prefect_trainer.local.console import Console
from prefect_trainer.local.debug import ignoring, log_ignored
from prefect_trainer.spec.errors import EngineError, EngineUnavailable

_STDIN, _STATUS, _RESIZE, _CLOSE = 0, 3, 4, 255
_PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")  # only the first can end the command's input


def execute(api: Api, pod: str, container: str, argv: list[str], console: Console) -> int:
    """Run a command in a pod, and return its exit code."""
    import websocket
    from kubernetes.stream.ws_client import create_websocket

    streams = {"stdin": console.stdin is not None, "stdout": True, "stderr": not console.is_terminal}
    query = urlencode({"container": container, "command": argv, "tty": console.is_terminal, **streams}, doseq=True)
    url = f"ws{api.server.removeprefix('http')}{api.path('pods', f'{pod}/exec')}?{query}"
    try:
        link = create_websocket(api.configuration, url, api.login() | {"sec-websocket-protocol": ", ".join(_PROTOCOLS)})
    except websocket.WebSocketBadStatusException as error:
        cause = f"status {error.status_code}"
        with ignoring(ValueError, KeyError, TypeError):
            cause = json.loads(error.resp_body or "")["message"]
        raise Refused(error.status_code, cause) from None
    except (websocket.WebSocketException, OSError) as error:
        raise EngineUnavailable(f"Kubernetes at {api.server} does not answer: {error}") from None

    def send(channel: int, data: bytes) -> None:
        with ignoring(websocket.WebSocketException):  # the command has ended
            link.send_binary(bytes([channel]) + data)

    def send_input(data: bytes) -> None:
        send(_STDIN, data) if data else send(_CLOSE, bytes([_STDIN]))

    def resize(size: os.terminal_size) -> None:
        send(_RESIZE, json.dumps({"Width": size.columns, "Height": size.lines}).encode())

    def receive() -> bytes:
        try:
            return bytes(link.recv() or b"")
        except (websocket.WebSocketException, OSError):
            log_ignored()
            return b""

    with closing(link), console.attached(send_input, resize):
        while message := receive():
            if message[0] == _STATUS and message[1:]:
                return _exit_code(json.loads(message[1:]))
            console.write(message[0], message[1:])
    raise EngineError("Kubernetes closed the connection while the command still ran.")


def _exit_code(status: dict[str, object]) -> int:
    match status:
        case {"status": "Success"}:
            return 0
        case {"details": {"causes": [{"reason": "ExitCode", "message": str(code)}, *_]}}:
            return int(code)
    raise EngineError(f"Kubernetes: {status.get('message')}")
