"""Starting and finding processes that outlive their starter.

Each has files that share a base name: `.owner` names it, `.out` is its output and `.status` its exit code.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from prefect_trainer._remote.common import files, machine
from prefect_trainer._remote.protocol.errors import SetupError


class ProcessTable:
    """This machine's processes, from Linux's /proc."""

    marker = "TRAINER_HOST_LABEL"  # a variable of all that a job's nodes start. It holds the job's folder.

    def identify(self, pid: int) -> str:
        """Name a process in a way that no later one shares, also after a reboot."""
        started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
        return f"{pid} {started} {_boot()}"

    def find(self, owner: str) -> int | None:
        """Return the id of the process that `identify` named, or None once it has ended."""
        pid = int(owner.partition(" ")[0])
        return pid if self.identify(pid) == owner and machine.state_of(pid) not in "ZX" else None

    def is_of_earlier_boot(self, owner: str) -> bool:
        return not owner.endswith(_boot())

    def marked(self, job_folder: Path) -> list[int]:
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if Path(environment_of(path.name).get(self.marker, "/")).is_relative_to(job_folder):
                    found.append(int(path.name))
        return found


def spawn(
    base: Path, argv: list[str], env: Mapping[str, str], inherited: list[int], table: ProcessTable, detach: bool = True
) -> subprocess.Popen[bytes]:
    """Start a process and record it. It blocks on stdin until then, so a crash cannot leave it untracked."""
    base.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{base}.status").write_text("   ")  # its end is written in place, which a full disk allows
    with open(f"{base}.out", "ab") as spool:
        try:
            process = subprocess.Popen(
                argv,
                env=env,
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=spool,
                stderr=spool,
                bufsize=0,
                pass_fds=inherited,
                start_new_session=detach,
            )
        except OSError as error:
            if error.filename != argv[0]:
                raise
            raise SetupError(f"cannot start {argv[0]}: {error.strerror}") from None
    assert process.stdin
    with process.stdin, suppress(BrokenPipeError):
        files.write_bytes(Path(f"{base}.owner"), table.identify(process.pid).encode())
        process.stdin.write(b".")
    return process


def exit_code(base: Path) -> int | None:
    """Read a process's exit code. Return None while it runs, and if it was killed before it could write one."""
    with suppress(OSError, ValueError):
        return int(Path(f"{base}.status").read_bytes())
    return None


def environment_of(pid: int | str) -> dict[str, str]:
    pairs = (
        os.fsdecode(each).partition("=") for each in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0") if each
    )
    return {name: value for name, _, value in pairs}


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
