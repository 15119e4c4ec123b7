"""Opening the `FileStore` at an address."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from prefect_trainer._remote.store import addresses
from prefect_trainer._remote.store.base import FileStore
from prefect_trainer._remote.store.folder import FolderStore
from prefect_trainer._remote.store.objects import ObjectStore
from prefect_trainer.spec.errors import EngineError, InvalidJob

STORE_TIMEOUT = 90


@runtime_checkable
class FileAccess(Protocol):
    """An engine through which the addresses of one scheme are reached."""

    scheme: str

    def open_files(self, address: str, image: str, opener: Opener) -> FileStore:
        """Open a folder there. `image` has a Python, in case something must be started to reach it."""


class Opener(ExitStack):
    """An opener of stores. What an engine starts for them is noted in `started`, and is removed when this is closed."""

    def __init__(self, warn: Callable[[str], object] = lambda _: None) -> None:
        super().__init__()
        self._warn = warn
        self.started: dict[str, Any] = {}

    def open(
        self, address: str, login: Callable[[], Mapping[str, str]], engine: Callable[[], object], image: str = ""
    ) -> FileStore:
        """Open the store at an address.

        Object storage needs `login`. A host needs the `engine`, and a claim also an image with Python.
        """
        if addresses.is_store(address):
            require_client(address)
            return ObjectStore(address, login(), STORE_TIMEOUT, self._warn)
        if not needs_engine(address):
            return FolderStore(Path(address))
        if not isinstance(access := engine(), FileAccess) or not address.startswith(access.scheme):
            raise EngineError(f"This backend does not reach {address}.")
        return access.open_files(address, image, self)


def needs_engine(address: str) -> bool:
    return address.startswith(("pvc://", "ssh://"))


def require_client(address: str) -> None:
    scheme = address.partition("://")[0]
    if not importlib.util.find_spec(addresses.CLIENTS[scheme]):
        raise InvalidJob(f"output: {address} needs: pip install 'prefect-trainer[{scheme}]'")
