"""The process that ranks are forked from. It runs as `exec(serve())`, which returns only in a rank."""

from __future__ import annotations

import importlib
import json
import os
import signal
import socket
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from prefect_trainer._remote.agent.preload import forked
from prefect_trainer._remote.rank import gc_pause, imports
from prefect_trainer._remote.rank.frameworks import torch_groups

_NO_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"  # or `torch.cuda.is_available()` would start CUDA
_OURS = ("rank.exceptions", "rank.paths", "rank.settings", "launchers.torch_direct")


def serve() -> CodeType:
    agent, (modules, sys.path[0]) = socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # as for a cold rank, though the client may ignore it
    for name in _OURS:  # each forked process would import them
        importlib.import_module(f"prefect_trainer._remote.{name}")
    before, was_given = dict(os.environ), _NO_CUDA in os.environ
    os.environ.setdefault(_NO_CUDA, "1")
    read, obstacle = _import(modules)
    for name in torch_groups.WRAPPED if "torch" in sys.modules else ():
        imports.holders("torch", name)
    if not was_given:
        del os.environ[_NO_CUDA]
    added = {name: value for name, value in os.environ.items() if before.get(name) != value}
    values = {name: [before.get(name), os.environ.get(name)] for names in read.values() for name in names}
    _send(agent, {"obstacle": obstacle or _obstacle(), "read": values})
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    printed = [os.pread(descriptor, 1 << 16, 0) for descriptor in (1, 2)]
    while True:
        size, descriptors, _, _ = socket.recv_fds(agent, 8, 2)
        if not size:
            os._exit(0)
        request = json.loads(agent.recv(int(size), socket.MSG_WAITALL))
        if not _fork():
            if _fork():  # its parent ends, so that the agent adopts it, and learns its exit code
                os._exit(0)
            os.setsid()
            _send(agent, {"pid": os.getpid()})
            agent.close()
            for target, descriptor, text in zip((1, 2), descriptors, printed):
                os.dup2(descriptor, target)
                os.close(descriptor)
                os.write(target, text if "RANK" in request["env"] else b"")
            return forked.begin(request["argv"], {**added, **request["env"]}, request["folder"], read)
        os.wait()
        for descriptor in descriptors:
            os.close(descriptor)


def _import(modules: list[str]) -> tuple[dict[str, set[str]], str]:
    """Import the modules. Return the variables that each package has read, and why an import failed, if one did."""
    read: dict[str, set[str]] = {}
    environ: Any = type(os.environ)
    get, names = environ.__getitem__, set[str]()

    def noting(self: Any, name: str) -> Any:
        if sys._getframe(1).f_code.co_name not in ("__iter__", "update", "copy"):  # a copy of all says nothing of any
            names.add(name)
        return get(self, name)

    environ.__getitem__ = noting
    try:
        with gc_pause.Pause(freeze=True):  # or a rank's collector would copy every page
            for module in modules:
                names = read.setdefault(module.partition(".")[0], set())
                importlib.import_module(module)
    except BaseException as error:
        return read, f"importing {module} raised {type(error).__name__}: {error}"
    finally:
        environ.__getitem__ = get
    return {package: {name for name in names if isinstance(name, str)} for package, names in read.items()}, ""


def _obstacle() -> str:
    """Return why a fork would be unsafe, or an empty string."""
    if not _fork():  # some thread pools, such as OpenBLAS's, end for a fork, and begin again when they are needed
        os._exit(0)
    os.wait()
    others = [each.name for each in threading.enumerate() if each is not threading.main_thread()]
    with suppress(OSError):
        tasks = (path for path in Path("/proc/self/task").iterdir() if path.name != str(os.getpid()))
        others += (name for path in tasks if not (name := (path / "comm").read_text().strip()).startswith("jemalloc"))
    if others:
        return f"importing them starts a thread ({others[0]}), which a fork would lose"
    if any("nvidia-uvm" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()):
        return "importing them starts CUDA, which does not work after a fork"
    return ""


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of threads, which `_obstacle` judges
        return os.fork()


def _send(agent: socket.socket, fields: dict[str, Any]) -> None:
    agent.sendall(json.dumps(fields).encode() + b"\n")
