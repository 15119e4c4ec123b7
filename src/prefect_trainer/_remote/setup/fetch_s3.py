"""Inputs from S3."""

from __future__ import annotations

import fnmatch
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Changed(Exception):
    """The source was written to while it was read."""


def look(source: str, ignored: list[str]) -> tuple[str, Callable[[Path], None]]:
    session, config = importlib.import_module("botocore.session"), importlib.import_module("botocore.config")
    bucket, _, key = source.removeprefix("s3://").rstrip("/").partition("/")
    settings = config.Config(connect_timeout=10, retries={"mode": "standard"})
    client = session.get_session().create_client("s3", config=settings)

    def under(prefix: str, limit: int | None = None) -> list[dict[str, Any]]:
        paging = {"MaxItems": limit, "PageSize": limit}
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, PaginationConfig=paging)
        return [item for page in pages for item in page.get("Contents", ()) if not item["Key"].endswith("/")]

    def listing() -> list[tuple[str, str, int]]:
        found = under(key and f"{key}/") or [item for item in under(key, 1) if item["Key"] == key]
        return sorted((item["Key"], item["ETag"], item["Size"]) for item in found if is_wanted(item["Key"]))

    def is_wanted(name: str) -> bool:
        return not any(fnmatch.fnmatchcase(name.removeprefix(key).lstrip("/"), pattern) for pattern in ignored)

    objects = listing()
    if not objects:
        raise FileNotFoundError("there is no object at or under this key")

    def download(folder: Path) -> None:
        from concurrent.futures import ThreadPoolExecutor

        import s3fs

        store, parent = s3fs.S3FileSystem(), f"{bucket}/{key}".rstrip("/").rpartition("/")[0]

        def get(path: str) -> None:
            if ".." in path.split("/"):
                raise ValueError(f"the key {path!r} points outside its folder")
            target = folder / "whole" / path.removeprefix(parent).lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            store.get_file(path, str(target))  # `get` would take a key's brackets for a pattern

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(get, [f"{bucket}/{name}" for name, _, _ in objects]))
        if listing() != objects:
            raise Changed("it was written to while it was fetched")

    return repr(objects), download
