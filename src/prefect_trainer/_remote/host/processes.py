"""Processes that outlive the helper. Each has files: `.owner` names it, `.out` is its output and `.status` its end."""

from __future__ import annotations

import os
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from prefect_trainer._remote.common import machine

MARK = "TRAINER_HOST_LABEL"  # in the environment of all that an attempt starts: its folder


def spawn(base: Path, argv: list[str], env: dict[str, str], inherited: list[int]) -> None:
    """It waits for a byte, which comes once it is noted."""
    base.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{base}.status").write_text("   ")
    with open(f"{base}.out", "ab") as spool:
        process = subprocess.Popen(
            argv,
            env={**os.environ, **env, MARK: str(base.parent)},
            cwd=base.parent,
            stdin=subprocess.PIPE,
            stdout=spool,
            stderr=spool,
            bufsize=0,
            pass_fds=inherited,
            start_new_session=True,
        )
    owner = _identify(process.pid)
    threading.Thread(target=process.wait, daemon=True).start()
    assert process.stdin
    with process.stdin, suppress(BrokenPipeError):
        Path(f"{base}.noted").write_text(owner)
        os.rename(f"{base}.noted", f"{base}.owner")
        process.stdin.write(b".")


def pid_of(base: Path) -> int | None:
    """None once it has ended."""
    with suppress(OSError, ValueError):
        owner = Path(f"{base}.owner").read_text()
        pid = int(owner.partition(" ")[0])
        return pid if _identify(pid) == owner and machine.state_of(pid) not in "ZX" else None
    return None


def is_of_earlier_boot(base: Path) -> bool:
    with suppress(OSError):
        return not Path(f"{base}.owner").read_text().endswith(_boot())
    return False


def environment_of(pid: int | str) -> dict[str, str]:
    pairs = (
        os.fsdecode(each).partition("=") for each in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0") if each
    )
    return {name: value for name, _, value in pairs}


def marked(folder: Path) -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found += [int(path.name)] if environment_of(path.name).get(MARK) == str(folder) else []
    return found


def _identify(pid: int) -> str:
    """A reboot uses the same ids again."""
    started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{pid} {started} {_boot()}"


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
