"""A cached virtual environment for each interpreter and list of packages, over that interpreter's own packages."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import time
from pathlib import Path

from prefect_trainer.engines.base import Launch, Progress
from prefect_trainer.engines.pip import PIP_INSTALL, pip_failure
from prefect_trainer.engines.waiting import run_program
from prefect_trainer.spec.home import home

# `--system-site-packages` would skip the packages of an interpreter that is itself in a virtual environment.
_CREATE = """
import glob, importlib.util, site, sys, venv
venv.create(sys.argv[1], symlinks=True, with_pip=not importlib.util.find_spec("pip"))
folders = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
with open(glob.glob(glob.escape(sys.argv[1]) + "/lib/*/site-packages")[0] + "/~base.pth", "w") as file:
    file.writelines(f"import site; site.addsitedir({folder!r})\\n" for folder in folders)
"""


def environment_with(python: str, launch: Launch, progress: Progress) -> Path:
    """The interpreter of an environment that holds the plan's packages."""
    requirements = "\n".join(launch.plan.requirements)
    key = hashlib.sha256(repr((python, os.path.getmtime(python), requirements)).encode()).hexdigest()[:16]
    folder = home("environments") / key
    ready, interpreter = folder / "ready", folder / "bin" / "python"
    env = {**os.environ, **launch.env(launch.plan.groups[0])}

    def run(*argv: str | Path) -> None:
        code, lines = run_program(list(map(str, argv)), env, progress, lambda line: progress.note(f"pip: {line}"))
        if code:
            raise pip_failure(lines)

    with folder.with_suffix(".lock").open("a") as lock:
        while not ready.exists():
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                progress.check()
                time.sleep(0.1)
                continue
            if not ready.exists():
                progress.note("Installing packages, once for this Python and list")
                shutil.rmtree(folder, ignore_errors=True)
                run(python, "-c", _CREATE, folder)
                (folder / "requirements.txt").write_text(requirements)
                run(interpreter, *PIP_INSTALL, folder / "requirements.txt")
                ready.touch()
    return interpreter
