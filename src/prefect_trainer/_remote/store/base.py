"""What nodes need of whatever keeps their files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

FILES_AT_ONCE = 16
T = TypeVar("T")
U = TypeVar("U")


class Store(ABC):
    """Names are paths from its top. A file appears only when it is whole. Calls raise `OSError`."""

    address: str
    warn: Callable[[str], object]
    is_degraded = False  # it keeps fewer copies than it should

    @abstractmethod
    def sizes(self, under: str = "") -> dict[str, int]:
        """Of all at or under a name."""

    @abstractmethod
    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        """Without those that do not exist."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None: ...

    def create(self, name: str, content: bytes) -> object:
        """Write it only if it does not exist. Of several who race, one does."""
        raise NotImplementedError

    def put(self, paths: Mapping[str, Path]) -> None:
        each(lambda name: self.put_one(name, paths[name]), paths)

    def put_one(self, name: str, path: Path) -> None:
        raise NotImplementedError

    def get(self, paths: Mapping[str, Path]) -> None:
        raise NotImplementedError

    def copy(self, sources: Mapping[str, str]) -> None:
        """Each name is given the address of its source."""
        raise NotImplementedError

    def abort_uploads(self, under: str) -> None:  # noqa: B027
        """Remove what uploads that were killed have left."""

    def claim_attempt(self, job: str, attempt: int, is_head: bool) -> None:  # noqa: B027
        """Raise `SetupError` unless this attempt may write. A head takes over from those of earlier attempts."""

    def renew_claim(self, job: str, attempt: int) -> None:  # noqa: B027
        """The same, from time to time."""

    def note_finished(self, attempt: int, node: int) -> None:  # noqa: B027
        """This node has uploaded all that it had."""


def each(work: Callable[[T], U], items: Iterable[T]) -> list[U]:
    items = list(items)
    if len(items) < 2:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(FILES_AT_ONCE)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
