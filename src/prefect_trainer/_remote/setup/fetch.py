"""Fetches one input into a cache.

It runs in a process of its own with the job's credentials. It prints progress, and last the path. Each version of a
source has its own folder, which gets its name only when complete. Every run asks which version is current, and the
clients that download take most of a second to import, so the question is put without them.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from prefect_trainer._remote.common import cache
from prefect_trainer._remote.common.programs import Progress, python_argv, run_program
from prefect_trainer._remote.protocol.errors import SetupError, is_transient
from prefect_trainer._remote.setup import fetch_hub, fetch_s3
from prefect_trainer._remote.store.addresses import CLIENTS

# The module, and our extra that brings it.
NEEDS = {"hf": ("huggingface_hub", "huggingface"), **{scheme: (module, scheme) for scheme, module in CLIENTS.items()}}
_TRANSIENT_FAULT = 75
_FORMAT = 2
_MAIN = f"from {__name__} import main; main(*sys.argv[1:])"
_ENDPOINTS = {"hf": ("HF_ENDPOINT",), "s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE")}


def client_of(source: str) -> str:
    return NEEDS[source.partition("://")[0]][0]


def missing_extra(source: str) -> str | None:
    module, extra = NEEDS[source.partition("://")[0]]
    return None if importlib.util.find_spec(module) else f"{source} needs: pip install 'prefect-trainer[{extra}]'"


def _split(source: str) -> tuple[str, list[str]]:
    """Split a source into its address and the patterns of its `?ignore=`."""
    source, _, patterns = source.partition("?ignore=")
    return source, list(filter(None, patterns.split(",")))


def malformed(source: str) -> str | None:
    source = _split(source)[0]
    if {".", ".."} & set(source.split("/")):
        return f"{source} has . or .. in its path"
    if source.startswith("hf://") and not fetch_hub.ADDRESS.fullmatch(source):
        return f"{source} is not hf://[datasets/]OWNER/NAME[@REVISION][/PATH]"
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _size(folder: Path) -> str:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # it was renamed on completion
                total += os.path.getsize(os.path.join(parent, name))
    return f"{total / 1e6:,.1f} MB"


def _download(download: Callable[[Path], None], folder: Path) -> None:
    print("fetching", flush=True)
    scratch, done = folder / ".prefect-trainer-download", threading.Event()
    (scratch / "whole").mkdir(parents=True)

    def show_progress() -> None:
        while not done.wait(3):
            os.utime(folder)  # so that it does not look abandoned
            print(f"{_size(folder)} so far", flush=True)

    reporter = threading.Thread(target=show_progress, daemon=True)
    reporter.start()
    try:
        download(scratch)
    finally:
        done.set()
        reporter.join()
    for path in (scratch / "whole").iterdir():
        path.rename(folder / path.name)
    shutil.rmtree(scratch)
    for path in folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o444)
    print(f"fetched {_size(folder)}", flush=True)


def _look(source: str) -> tuple[str, Callable[[Path], None]]:
    """Return a source's current version, and a function that downloads it into the subfolder `whole` of a folder."""
    if source.startswith(("hf://", "s3://")):
        return (fetch_hub.look if source.startswith("hf://") else fetch_s3.look)(*_split(source))
    from prefect_trainer._remote.setup import fetch_store  # few jobs need its imports

    return fetch_store.look(*_split(source))


def fetch(source: str, inputs: Path) -> Path:
    """Fetch a source's current version into the cache, and return its path.

    A source that does not answer is an error, whatever the cache holds: that may be another version.
    """
    scheme = source.partition("://")[0]
    folder = inputs / _digest(repr((_FORMAT, source, [os.environ.get(name) for name in _ENDPOINTS.get(scheme, ())])))
    version, download = _look(source)
    say_once = functools.cache(lambda: print("waiting for another job that fetches it", flush=True))
    entry = folder / f"version-{_digest(version)}"
    return cache.content_of(cache.get(entry, functools.partial(_download, download), say_once))


def main(source: str, inputs: str = "") -> None:
    """Fetch a source and print its path. With no folder for `inputs`, only print a digest of its current version."""
    try:
        print(fetch(source, Path(inputs)) if inputs else _digest(_look(source)[0]), flush=True)
    except Exception as error:
        print(" ".join(f"{type(error).__name__}: {error}".split()), flush=True)
        os._exit(_TRANSIENT_FAULT if is_transient(error) else 1)
    os._exit(0)  # the clients' threads are slow to end


def in_a_process(python: str, name: str, source: str, inputs: Path, env: dict[str, str], progress: Progress) -> Path:
    """Fetch the input `name` in a subprocess, and return its path. Raises `SetupError`."""

    def show(line: str) -> None:
        if not line.startswith(str(inputs)):
            progress.note(f"Input {name} ({source}): {line}")

    argv = [*python_argv(python, _MAIN), source, str(inputs)]
    exit_code, lines = run_program(argv, {**env, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}, progress, show)
    if exit_code:
        cause = lines[-1] if lines else f"exit code {exit_code}"
        raise SetupError(f"inputs.{name}: {source}: {cause}", transient=exit_code == _TRANSIENT_FAULT)
    return Path(lines[-1])


def version_in_a_process(python: str, name: str, source: str, env: dict[str, str]) -> str:
    """Get a digest of a source's current version, in a subprocess. Raises `SetupError` if the source does not say."""
    done = subprocess.run([*python_argv(python, _MAIN), source], env=env, capture_output=True, errors="replace")
    answer = done.stdout.strip().rpartition("\n")[2]
    if done.returncode:
        raise SetupError(f"inputs.{name}: {source}: {answer or f'exit code {done.returncode}'}")
    return answer
