"""Fetches one input into a cache: `python -m prefect_trainer.node.fetch SOURCE CACHE`.

It runs in a process of its own with the job's variables, which hold the credentials. It prints progress, and last the
path. Each version of a source has its own folder, which gets its name only when it is whole.
"""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path

NEEDS = {"hf": ("huggingface_hub", "huggingface"), "s3": ("s3fs", "s3")}  # the module, and our extra that brings it
PASSING_FAULT = 75

# What is there now, and how to download it into a folder.
Listing = tuple[str, Callable[[Path], None]]


def missing_extra(source: str) -> str | None:
    module, extra = NEEDS[source.partition("://")[0]]
    return None if importlib.util.find_spec(module) else f"{source} needs: pip install 'prefect-trainer[{extra}]'"


def _hugging_face(source: str) -> Listing:
    import huggingface_hub

    parts = re.fullmatch(r"hf://(?:(model|dataset)s/)?([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?(?:/(.*?))?/?", source)
    if not parts:
        raise ValueError("write hf://[datasets/]OWNER/NAME[@REVISION][/PATH]")
    kind, repository, revision, inside = parts.groups()
    commit = huggingface_hub.HfApi().repo_info(repository, repo_type=kind, revision=revision, timeout=20).sha

    def download(folder: Path) -> None:
        patterns = [inside, f"{inside}/*"] if inside else None
        files = folder / "repository"
        huggingface_hub.snapshot_download(
            repository, repo_type=kind, revision=commit, local_dir=files, allow_patterns=patterns
        )
        shutil.rmtree(files / ".cache", ignore_errors=True)
        found = files / (inside or "")
        if not found.exists():
            raise FileNotFoundError(f"the repository has no {inside}")
        found.rename(folder / "whole" / found.name)

    return str(commit), download


def _s3(source: str) -> Listing:
    import s3fs

    store, path = s3fs.S3FileSystem(), source.removeprefix("s3://").rstrip("/")
    objects = {key: facts for key, facts in store.find(path, detail=True).items() if not key.endswith("/")}
    if not objects:
        raise FileNotFoundError("there is no object at or under this key")

    def download(folder: Path) -> None:
        parent = path.rpartition("/")[0]
        names = [key.removeprefix(parent).lstrip("/") for key in objects]
        if unsafe := [name for name in names if ".." in name.split("/")]:
            raise ValueError(f"the key {unsafe[0]!r} points outside its folder")
        store.get(list(objects), [str(folder / "whole" / name) for name in names])

    return repr(sorted((key, facts.get("ETag"), facts["size"]) for key, facts in objects.items())), download


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_passing(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", 0)
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    return status == 429 or status >= 500 or bool(re.search("Connect|Timeout|Offline", names))


def _show_progress(folder: Path, done: threading.Event) -> None:
    while not done.wait(3):
        sizes = []
        for parent, _, names in os.walk(folder):
            sizes += [path.stat().st_size for name in names if (path := Path(parent, name)).exists()]
        print(f"{sum(sizes) / 1e6:,.0f} MB so far", flush=True)


def fetch(source: str, cache: Path) -> Path:
    endpoint = [os.environ.get(name) for name in ("HF_ENDPOINT", "AWS_ENDPOINT_URL")]
    folder = cache / _digest(repr((source, endpoint)))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        version, download = (_hugging_face if source.startswith("hf://") else _s3)(source)
    except Exception as error:  # each client has its own family of errors
        cached = sorted(folder.glob("version-*"), key=os.path.getmtime)
        if not cached or not _is_passing(error):
            raise
        print(f"cannot be reached ({type(error).__name__}), so the cached copy is used", flush=True)
        return next(cached[-1].iterdir())
    whole, partial = folder / f"version-{_digest(version)}", folder / "partial"
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not whole.exists():
            print("fetching", flush=True)
            shutil.rmtree(partial, ignore_errors=True)
            (partial / "whole").mkdir(parents=True)
            done = threading.Event()
            threading.Thread(target=_show_progress, args=(partial, done), daemon=True).start()
            download(partial)
            done.set()
            for path in (partial / "whole").rglob("*"):
                path.chmod(0o755 if path.is_dir() else 0o444)
            (partial / "whole").rename(whole)
            shutil.rmtree(partial)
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
