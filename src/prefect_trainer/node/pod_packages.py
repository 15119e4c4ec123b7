"""Installing packages in a pod."""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
import tempfile
from collections import deque
from collections.abc import Callable

from prefect_trainer.node.installs import PIP_INSTALL, may_pass
from prefect_trainer.node.pod_order import CACHE, SCRATCH, CannotSetUp, Order
from prefect_trainer.node.text import Masker


def run(argv: list[str], env: dict[str, str], show: Callable[[str], None]) -> tuple[int, list[str]]:
    lines: deque[str] = deque(maxlen=15)
    with subprocess.Popen(
        [sys.executable, *argv],
        env={**os.environ, **env},
        cwd=SCRATCH,  # where no module of the job's can shadow the program
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            lines.append(line.rstrip())
            show(lines[-1])
    return process.returncode, list(lines)


def pip(field: str, lines: list[str], options: list[str], order: Order, mask: Masker) -> None:
    env = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore", "PIP_CACHE_DIR": f"{CACHE}/pip"}
    with tempfile.NamedTemporaryFile("w", dir=SCRATCH) as file:
        print(*lines, sep="\n", file=file, flush=True)
        code, said = run(
            [*PIP_INSTALL, file.name, *options], env | order["pip_env"], lambda line: say(mask(f"pip: {line}"))
        )
    if code:
        output = "\n".join(said)
        raise CannotSetUp(f"{field}: pip failed:\n{output}", may_pass(output))


def install(order: Order, mask: Masker) -> None:
    """Into the image's own environment if we may write there, and else beside it."""
    base, options = f"{SCRATCH}/packages", []
    if not os.access(sysconfig.get_path("purelib"), os.W_OK):
        os.environ["PATH"] = before(f"{base}/bin", "PATH")
        if sys.prefix == sys.base_prefix:
            options, os.environ["PYTHONUSERBASE"] = ["--user"], base
        else:  # a virtual environment has no user site
            options, os.environ["PYTHONPATH"] = ["--target", base], before(base, "PYTHONPATH")
    pip("packages", order["requirements"], options, order, mask)


def before(path: str, variable: str) -> str:
    return os.pathsep.join(filter(None, [path, os.environ.get(variable)]))


def say(line: str) -> None:
    print(line, flush=True)
