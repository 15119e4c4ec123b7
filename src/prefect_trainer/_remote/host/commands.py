"""Running a program on this host for the client, and connecting the client to a socket here."""

from __future__ import annotations

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
from contextlib import suppress

from prefect_trainer._remote.common import machine
from prefect_trainer._remote.host import processes
from prefect_trainer._remote.host.nodes import Nodes
from prefect_trainer._remote.host.wire import Stream

INPUT, RESIZE = 0, 4  # a chunk's first byte. Standard output is 1, and standard error 2.
SIZE = struct.Struct("HH")
_TAKE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
)


class Commands:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes

    def python(
        self, stream: Stream, arguments: list[str], beside: tuple[str, int, str] | None, terminal: str | None
    ) -> int:
        """Run Python with its input and output on the stream, and return its exit code.

        It gets the variables of the node that it is `beside`. With `terminal`, it gets a terminal of that type.
        """
        env, argv = dict(os.environ), [sys.executable, *arguments]
        if beside:
            if not (reaper := self._nodes.pid_of(self._nodes.files_of(*beside))):
                raise OSError(f"{beside[2]} does not run")
            env = processes.environment_of(reaper)
        if terminal is None:
            (stdin, ours), (output, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
            sources = {1: output, 2: errors}
        else:
            ours, stdin = os.openpty()
            stdout, stderr, sources, env["TERM"] = stdin, stdin, {1: os.dup(ours)}, terminal
            argv = [sys.executable, "-I", "-S", "-c", _TAKE_TERMINAL, *argv]
        process = subprocess.Popen(argv, env=env, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True)
        for descriptor in {stdin, stdout, stderr}:
            os.close(descriptor)
        threading.Thread(target=_feed, args=(stream, ours, process), daemon=True).start()
        readers = [threading.Thread(target=_pass_on, args=(*each, stream), daemon=True) for each in sources.items()]
        for reader in readers:
            reader.start()
        status = process.wait()
        for reader in readers:
            reader.join(None if terminal is None else 1)
        return status if status >= 0 else 128 - status

    def dial(self, stream: Stream, path: str) -> None:
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(path)
            join(peer, stream)


def join(peer: socket.socket, stream: Stream) -> threading.Thread:
    """Copy both ways between a socket and a stream, until `peer` stops sending. Return the thread that copies to it."""

    def inward() -> None:
        with suppress(OSError):
            while chunk := stream.receive():
                peer.sendall(chunk)
            peer.shutdown(socket.SHUT_WR)
        stream.has_ended.wait()
        with suppress(OSError):
            peer.shutdown(socket.SHUT_RDWR)

    copier = threading.Thread(target=inward, daemon=True)
    copier.start()
    with suppress(OSError):
        while chunk := peer.recv(1 << 16):
            stream.write(chunk)
    stream.send_no_more()
    return copier


def _feed(stream: Stream, sink: int, process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), open(sink, "wb") as file:
        while chunk := stream.receive():
            if chunk[0] == RESIZE:
                fcntl.ioctl(sink, termios.TIOCSWINSZ, chunk[1:] + bytes(4))
            else:
                file.write(chunk[1:])
                file.flush()
    stream.has_ended.wait()
    if process.returncode is None:  # whoever asked for it has gone
        machine.send_signal(-process.pid, signal.SIGHUP)


def _pass_on(channel: int, source: int, stream: Stream) -> None:
    with suppress(OSError), open(source, "rb", buffering=0) as file:
        while data := file.read(1 << 16):
            stream.write(bytes([channel]) + data)
