"""Running the installer, and explaining its failures."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from prefect_trainer._remote.common import cache
from prefect_trainer._remote.common.programs import Progress, run_program
from prefect_trainer._remote.protocol.errors import SetupError
from prefect_trainer._remote.setup import installer

_TRANSIENT = re.compile(r"ReadTimeoutError|IncompleteRead|Connection reset|too many 5\d\d|HTTP error (429|5\d\d)")


def request(requirements: list[str], files: Path | None, overlay: Path | None, env: dict[str, str]) -> bytes:
    """Encode a request for the installer.

    It installs into the interpreter's own environment, or into a new one at `overlay`. `env` is added for pip.
    """
    return json.dumps(
        {"requirements": requirements, "files": files, "overlay": overlay, "env": env}, default=str
    ).encode()


def failure(field: str, exit_code: int, last_lines: list[str]) -> SetupError:
    if exit_code == installer.BAD_REQUEST:
        return SetupError(f"{field}: {last_lines[-1]}")
    output = "\n".join(last_lines)
    return SetupError(f"{field}: pip failed:\n{output}", transient=bool(_TRANSIENT.search(output)))


def environment(
    entry: Path, python: list[str], requirements: list[str], files: Path, env: dict[str, str], progress: Progress
) -> Path:
    """Return a cached virtual environment with these packages, over those of the command `python`."""

    def build(folder: Path) -> None:
        progress.check()  # the job may have been cancelled while it waited
        progress.note("Installing packages, once for this Python and list")
        install(python[-1], requirements, files, folder, env, progress, within=python[:-1])

    def wait() -> None:
        progress.note("Waiting for another job that installs the same packages")
        progress.check()

    return cache.get(entry, build, wait)


def install(
    python: str,
    requirements: list[str],
    files: Path | None,
    overlay: Path | None,
    env: dict[str, str],
    progress: Progress,
    field: str = "packages",
    within: Sequence[str] = (),
) -> str:
    """Install on this machine, and give the Python that has the packages. `env` is all of pip's environment.

    `within` is a command that runs another, as in a container that sees our files.
    """
    with tempfile.TemporaryDirectory() as folder:
        request_file = Path(folder, "order.json")
        request_file.write_bytes(request(requirements, files, overlay, {}))
        argv = [*within, python, installer.__file__, str(request_file)]
        exit_code, lines = run_program(argv, env, progress, lambda line: progress.note(f"pip: {line}"))
    if exit_code:
        raise failure(field, exit_code, lines)
    return str(overlay / "bin" / "python") if overlay else python
