"""Finding GPUs that are busy with work that holds no lock of ours: someone's notebook, or a job of another engine."""

from __future__ import annotations

import pwd
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

LEAST_MIB, LEAST_SHARE = 1024, 0.1  # a desktop uses less
ASK_EVERY = 3  # while a job waits. nvidia-smi can take seconds.
Run = Callable[[list[str]], str]  # gives what nvidia-smi prints for these arguments
_FORMAT = "--format=csv,noheader,nounits"
_last: dict[str, tuple[float, dict[str, str]]] = {}


def run_here(arguments: list[str]) -> str:
    try:
        argv = ["nvidia-smi", *arguments]
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def holders(run: Run = run_here, machine: str = "") -> dict[str, str]:
    """Return who uses each GPU whose memory is in use. `machine` names the one that `run` asks, if not this one."""
    asked_at, found = _last.get(machine, (0, {}))
    if not found or time.monotonic() > asked_at + ASK_EVERY:
        rows = _rows(run(["--query-gpu=uuid,memory.used,memory.total", _FORMAT]))
        found = {gpu: "a process that is not ours" for gpu, used, total in rows if _is_full(used, total)}
        if found and not machine:  # a container is not shown others' processes
            found |= {gpu: who for gpu, who in _processes(run).items() if gpu in found}
        _last[machine] = time.monotonic(), found
    return found


def _rows(text: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.split(",")] for line in text.splitlines() if line.count(",") == 2]


def _is_full(used: str, total: str) -> bool:
    return used.isdecimal() and total.isdecimal() and int(used) > max(LEAST_MIB, int(total) * LEAST_SHARE)


def _processes(run: Run) -> dict[str, str]:
    """Describe the process that uses the most memory on each GPU."""
    rows = _rows(run(["--query-compute-apps=gpu_uuid,pid,used_memory", _FORMAT]))
    rows.sort(key=lambda row: int(row[2]) if row[2].isdecimal() else 0)
    return {gpu: _describe(pid) for gpu, pid, _ in rows if pid.isdecimal()}


def _describe(pid: str) -> str:
    with suppress(OSError, KeyError):
        process = Path("/proc", pid)
        return (
            f"process {pid} ({(process / 'comm').read_text().strip()}) of {pwd.getpwuid(process.stat().st_uid).pw_name}"
        )
    return f"process {pid}"
