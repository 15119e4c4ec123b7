"""Inputs from the stores that only fsspec reaches for us."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Callable
from pathlib import Path

from prefect_trainer._remote.common import files
from prefect_trainer._remote.store.objects import ObjectStore


def look(source: str, ignored: list[str]) -> tuple[str, Callable[[Path], None]]:
    store = ObjectStore(source.rstrip("/"), os.environ, timeout=0)
    found = store.details()
    names = sorted(name for name in found if not any(fnmatch.fnmatchcase(name, pattern) for pattern in ignored))
    if not names:
        raise FileNotFoundError("there is no object at or under this key")
    if strays := [name for name in names if name and not files.is_plain(name)]:
        raise ValueError(f"the key {strays[0]!r} points outside its folder")
    last = store.address.rpartition("/")[2]
    version = [(name, found[name]["size"], found[name].get("etag") or found[name].get("ETag")) for name in names]
    return repr(version), lambda folder: store.get({name: folder / "whole" / last / name for name in names})
