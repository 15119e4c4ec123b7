"""Facts about a host, and which other hosts it reaches."""

from __future__ import annotations

import fcntl
import glob
import os
import platform
import re
import shutil
import socket
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

_GET_FLAGS, _GET_ADDRESS, _GET_MASK = 0x8913, 0x8915, 0x891B
_IS_RUNNING = 0x40


class Facts:
    def __init__(self, root: Path) -> None:
        self._root, self._nonce = root, os.urandom(8).hex()
        self._listener: socket.socket | None = None

    def describe(self) -> dict[str, Any]:
        runtime = os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
        named = [os.environ.get(name, "").removeprefix("unix://") for name in ("DOCKER_HOST", "CONTAINER_HOST")]
        sockets = [("docker", named[0]), ("podman", named[1]), ("docker", "/var/run/docker.sock")]
        sockets += [("docker", f"{runtime}/docker.sock"), ("podman", f"{runtime}/podman/podman.sock")]
        torch = [path for folder in sys.path for path in glob.glob(f"{glob.escape(folder)}/torch-*.dist-info")]
        return {
            "root": str(self._root),
            "library": sys.path[0],
            "python": sys.executable,
            "python_version": platform.python_version(),
            "torch_version": torch[0].rpartition("/torch-")[2].removesuffix(".dist-info") if torch else "",
            "path": os.environ.get("PATH", os.defpath),
            "user": f"{os.getuid()}:{os.getgid()}",
            "groups": [str(group) for group in os.getgroups()],
            "interfaces": interfaces(),
            "variables": [name for name in os.environ if name.endswith("_SOCKET_IFNAME")],
            "sockets": [
                each for each in (*sockets, ("podman", "/run/podman/podman.sock")) if os.access(each[1], os.W_OK)
            ],
        }

    def health(self) -> dict[str, Any]:
        settings = [Path("/etc/systemd/logind.conf"), *sorted(Path("/etc/systemd/logind.conf.d").glob("*.conf"))]
        text = "\n".join(path.read_text(errors="replace") for path in settings if os.access(path, os.R_OK))
        kills = re.findall(r"^KillUserProcesses\s*=\s*(\w+)", text, re.MULTILINE)[-1:] in (["yes"], ["true"], ["1"])
        return {"free": shutil.disk_usage(self._root).free, "logout_kills": kills}

    def listen(self) -> tuple[int, str]:
        """Listen on a port of the range that NCCL and Gloo use. Return the port, and the nonce that it answers with."""
        if not self._listener:
            self._listener = socket.create_server(("", 0), backlog=256)
            threading.Thread(target=self._answer, args=(self._listener,), daemon=True).start()
        return self._listener.getsockname()[1], self._nonce

    def reach(self, targets: list[tuple[str, int, str]], timeout: float) -> list[str]:
        """Connect to each address and port, expecting its nonce, and return for each what went wrong, if anything.

        With no nonce, a refusal counts as success: it shows that the machine is up.
        """

        def knock(target: tuple[str, int, str]) -> str:
            address, port, nonce = target
            try:
                with socket.create_connection((address, port), timeout) as peer:
                    return "" if not nonce or peer.recv(64) == nonce.encode() else "another machine answers"
            except OSError as error:
                return "" if not nonce and isinstance(error, ConnectionRefusedError) else error.strerror or str(error)

        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(knock, targets))

    def _answer(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError), listener.accept()[0] as peer:
                peer.sendall(self._nonce.encode())


def interfaces() -> list[dict[str, Any]]:
    """List the network interfaces that are up and have an IPv4 address, except the loopback."""
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                request, speed = struct.pack("256s", name.encode()), 0
                flags, address, mask = (
                    fcntl.ioctl(asker, what, request) for what in (_GET_FLAGS, _GET_ADDRESS, _GET_MASK)
                )
                with suppress(OSError, ValueError):
                    speed = int(Path("/sys/class/net", name, "speed").read_text())
                if struct.unpack_from("H", flags, 16)[0] & _IS_RUNNING and address[20] != 127:
                    place = "/".join(socket.inet_ntoa(each[20:24]) for each in (address, mask))
                    is_default = any(route[:2] == [name, "00000000"] for route in routes)
                    found.append({"name": name, "address": place, "speed": speed, "is_default": is_default})
    return found
