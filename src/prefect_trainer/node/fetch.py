"""Fetches one input into a cache: `python -m prefect_trainer.node.fetch SOURCE CACHE`.

It runs in a process of its own with the job's credentials. It prints progress, and last the path. Each version of a
source has its own folder, which gets its name only when it is whole. Every run asks which version is current, and the
clients that download take most of a second to import, so the question is put without them.
"""

from __future__ import annotations

import fcntl
import fnmatch
import hashlib
import importlib.util
import json
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

NEEDS = {"hf": ("huggingface_hub", "huggingface"), "s3": ("s3fs", "s3")}  # the module, and our extra that brings it
PASSING_FAULT = 75
UNCHECKED = "so the cached copy is used, which may be out of date"
_FORMAT = 1
_HUB = re.compile(r"hf://(?:(model|dataset)s/)?([\w.-]+(?:/[\w.-]+)?)(?:@([^/]+))?(?:/(.*?))?/?")
_ENDPOINTS = {"hf": ("HF_ENDPOINT",), "s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE")}

# What is there now, and how to download it into the `whole` of a folder.
Listing = tuple[str, Callable[[Path], None]]


class Changed(Exception):
    """The source was written to while it was read."""


def missing_extra(source: str) -> str | None:
    module, extra = NEEDS[source.partition("://")[0]]
    return None if importlib.util.find_spec(module) else f"{source} needs: pip install 'prefect-trainer[{extra}]'"


def _split(source: str) -> tuple[str, list[str]]:
    """The source proper, and the patterns of its `?ignore=`."""
    source, _, patterns = source.partition("?ignore=")
    return source, list(filter(None, patterns.split(",")))


def malformed(source: str) -> str | None:
    source = _split(source)[0]
    if {".", ".."} & set(source.split("/")):
        return f"{source} has . or .. in its path"
    if source.startswith("hf://") and not _HUB.fullmatch(source):
        return f"{source} is not hf://[datasets/]OWNER/NAME[@REVISION][/PATH]"
    return None


def _hub_parts(source: str) -> tuple[str, str, str, str]:
    parts = _HUB.fullmatch(source)
    if not parts:
        raise ValueError(malformed(source))
    return parts[1] or "model", parts[2], unquote(parts[3] or "main"), parts[4] or ""


def _hub_commit(source: str) -> str | None:
    """The current commit, if one plain request tells it. Whatever goes wrong is left to the real client."""
    import http.client
    import urllib.request

    env = os.environ
    kind, repository, revision, _ = _hub_parts(source)
    if re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    if env.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        return None
    hub_home = env.get("HF_HOME") or os.path.join(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    token_file = Path(env.get("HF_TOKEN_PATH") or os.path.join(hub_home, "token")).expanduser()
    endpoint = (env.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    with suppress(OSError, ValueError, KeyError, TypeError, http.client.HTTPException):
        request = urllib.request.Request(f"{endpoint}/api/{kind}s/{repository}/revision/{quote(revision, safe='')}")
        if token := (env.get("HF_TOKEN") or (token_file.read_text() if token_file.exists() else "")).strip():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.urlopen(request, timeout=5) as answer:
            return str(json.load(answer)["sha"])
    return None


def _hugging_face(source: str, ignored: list[str]) -> Listing:
    kind, repository, revision, inside = _hub_parts(source)
    commit = _hub_commit(source)
    if not commit:
        from huggingface_hub import HfApi

        commit = str(HfApi().repo_info(repository, repo_type=kind, revision=revision, timeout=20).sha)

    def download(folder: Path) -> None:
        from huggingface_hub import snapshot_download

        files = folder / "repository"
        patterns = [inside, f"{inside}/*"] if inside else None
        left_out = [*ignored, *(f"{inside}/{pattern}" for pattern in ignored if inside)]
        snapshot_download(
            repository,
            repo_type=kind,
            revision=commit,
            local_dir=files,
            allow_patterns=patterns,
            ignore_patterns=left_out,
        )
        shutil.rmtree(files / ".cache", ignore_errors=True)
        found = files if "*" in inside else files / inside
        if not (found.is_file() or any(found.glob("*"))):
            raise FileNotFoundError(f"the repository has no {inside or 'files'}")
        found.rename(folder / "whole" / found.name)

    return commit, download


def _s3(source: str, ignored: list[str]) -> Listing:
    session, config = importlib.import_module("botocore.session"), importlib.import_module("botocore.config")
    bucket, _, key = source.removeprefix("s3://").rstrip("/").partition("/")
    patience = config.Config(connect_timeout=10, retries={"mode": "standard"})
    client = session.get_session().create_client("s3", config=patience)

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


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_passing(error: BaseException | None) -> bool:
    """Each client has its own family of errors, and some wrap the one that tells."""
    if error is None:
        return False
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    else:
        status = getattr(response, "status_code", 0)
    if status:
        return bool(status == 429 or status >= 500)
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    pattern = "Connect|Timeout|Offline|Network|RemoteProtocol|Payload|Incomplete|Changed"
    return bool(re.search(pattern, names)) or _is_passing(error.__cause__)


def _size(folder: Path) -> str:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # renamed, now that it is whole
                total += os.path.getsize(os.path.join(parent, name))
    return f"{total / 1e6:,.1f} MB"


def _download(download: Callable[[Path], None], partial: Path, whole: Path) -> None:
    print("fetching", flush=True)
    shutil.rmtree(partial, ignore_errors=True)
    (partial / "whole").mkdir(parents=True)
    done = threading.Event()

    def show_progress() -> None:
        while not done.wait(3):
            print(f"{_size(partial)} so far", flush=True)

    reporter = threading.Thread(target=show_progress, daemon=True)
    reporter.start()
    try:
        download(partial)
        for path in (partial / "whole").rglob("*"):
            path.chmod(0o755 if path.is_dir() else 0o444)
        (partial / "whole").rename(whole)
    finally:
        done.set()
        reporter.join()
        shutil.rmtree(partial, ignore_errors=True)
    print(f"fetched {_size(whole)}", flush=True)


def fetch(source: str, cache: Path) -> Path:
    scheme = source.partition("://")[0]
    folder = cache / _digest(repr((_FORMAT, source, [os.environ.get(name) for name in _ENDPOINTS[scheme]])))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        version, download = (_hugging_face if scheme == "hf" else _s3)(*_split(source))
    except Exception as error:
        cached = sorted(folder.glob("version-*"), key=os.path.getmtime)
        if not cached or not _is_passing(error):
            raise
        print(f"cannot be reached ({type(error).__name__}), {UNCHECKED}", flush=True)
        return next(cached[-1].iterdir())
    whole = folder / f"version-{_digest(version)}"
    if not whole.exists():
        with (folder / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("waiting for another job that fetches it", flush=True)
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not whole.exists():
                _download(download, folder / "partial", whole)
    os.utime(whole)  # the one that was current last is the one to fall back on
    return next(whole.iterdir())


def main(source: str, cache: str) -> None:
    try:
        print(fetch(source, Path(cache)), flush=True)
    except Exception as error:
        print(" ".join(f"{type(error).__name__}: {error}".split()), flush=True)
        os._exit(PASSING_FAULT if _is_passing(error) else 1)
    os._exit(0)  # the clients' threads are slow to end


if __name__ == "__main__":
    main(*sys.argv[1:])
