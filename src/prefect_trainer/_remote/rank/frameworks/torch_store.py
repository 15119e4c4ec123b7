"""Keeping torch's store, which has no authentication, off the interfaces that the job does not use."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress
from typing import Any

_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant")


def narrow() -> None:
    """Patch torch's `TCPStore` to listen only on the job's address.

    By itself it listens on all interfaces. From torch 2.1 on, it takes a socket that we have bound.
    """
    store = sys.modules["torch._C._distributed_c10d"].TCPStore
    real = store.__init__
    if "master_listen_fd" not in (real.__doc__ or "") or hasattr(real, "is_ours"):
        return

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        given = dict(zip((*_PARAMETERS, "master_listen_fd", "use_libuv"), arguments), **options)
        if (
            given.get("is_master")
            and given.get("master_listen_fd") is None
            and (host := _address(given.get("host_name")))
        ):
            with suppress(
                OSError, KeyError, TypeError
            ):  # torch shares a store of its own on that port, or says why not
                listener = socket.create_server((host, given["port"]), backlog=socket.SOMAXCONN)
                given.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
        real(self, **given)

    __init__.__doc__, __init__.is_ours = real.__doc__, True  # type: ignore[attr-defined]
    store.__init__ = __init__


def _address(host: str | None) -> str | None:
    """Return the address to bind the store to.

    Return None if other machines may know this one by another address than the script does.
    """
    head = os.environ.get("TRAINER_HEAD_HOST", "")
    if host == head:
        return host
    is_one_machine = head.startswith("127.") or os.environ.get("TRAINER_NODES") == "1"
    return None if not is_one_machine else "127.0.0.1" if host in ("", "0.0.0.0") else host
