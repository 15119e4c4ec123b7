"""Waiting for torch's store. A process that finds none backs off for half a second or more; we try every 20 ms.

This is our one use of a private API of torch.
"""

from __future__ import annotations

import socket
import sys
import time
from importlib import util
from typing import Any

_MODULE = "torch.distributed.rendezvous"
VERSIONS = range(15)  # the minor versions of torch 2 whose `_create_c10d_store` we know
_PATIENCE = 10  # after this, torch's own retries and time-out take over


def wait_for_store(host: str, port: int, patience: float = float("inf")) -> None:
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), 3).close()
            return
        except OSError:
            time.sleep(0.02)


class KnockFirst:
    """On `sys.meta_path`, it makes `init_process_group` wait so. Any other version of torch is left alone."""

    def find_spec(self, name: str, *_: object) -> Any:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = util.find_spec(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                execute(module)
                if module.__name__ == _MODULE and hasattr(module, "_create_c10d_store") and _is_known_version():
                    module._create_c10d_store = _knocking(module._create_c10d_store)

            spec.loader.exec_module = execute_and_wrap
        return spec


def _is_known_version() -> bool:
    version = str(getattr(sys.modules["torch"], "__version__", ""))
    return version.startswith(tuple(f"2.{minor}." for minor in VERSIONS))


def _knocking(create: Any) -> Any:
    def create_store(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        if rank:
            wait_for_store(hostname, port, _PATIENCE)
        return create(hostname, port, rank, *args, **kwargs)

    return create_store
