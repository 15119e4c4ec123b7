"""A cached virtual environment for each interpreter and list of packages, over that interpreter's own packages."""

from __future__ import annotations

import fcntl
import os
import shutil
import time
import uuid
from pathlib import Path

from prefect_trainer.engines.base import Launch
from prefect_trainer.engines.pip import cache_key, pip_env, pip_failure
from prefect_trainer.local.home import home
from prefect_trainer.local.waiting import Progress, python_argv, run_program
from prefect_trainer.node.installs import PIP_INSTALL

# `--system-site-packages` would skip the packages of an interpreter that is itself in a virtual environment.
# Its programs, such as torchrun, are wrapped: as they are, they would start the Python that lacks the new packages.
_CREATE = """
import glob, importlib.util, os, shlex, site, sys, sysconfig, venv
target = sys.argv[1]
venv.create(target, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
folders = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
with open(glob.glob(glob.escape(target) + "/lib/*/site-packages")[0] + "/~base.pth", "w") as file:
    file.writelines(f"import site; site.addsitedir({folder!r})\\n" for folder in folders)
ours = os.fsencode(os.path.join(os.path.dirname(sys.executable), "python"))
for program in glob.glob(glob.escape(sysconfig.get_path("scripts")) + "/*"):
    wrapper = os.path.join(target, "bin", os.path.basename(program))
    if os.path.isfile(program) and os.access(program, os.R_OK) and not os.path.lexists(wrapper):
        with open(program, "rb") as file:
            if not file.readline(4096).startswith(b"#!" + ours):
                continue
        with open(wrapper, "w") as file:
            file.write(f'#!/bin/sh\\nexec {shlex.join([target + "/bin/python", program])} "$@"\\n')
        os.chmod(wrapper, 0o755)
"""


def environment_with(python: str, launch: Launch, progress: Progress) -> Path:
    """The interpreter of an environment that holds the plan's packages."""
    ready = home("environments") / cache_key(f"{python} {os.path.getmtime(python)}", launch.plan)
    with ready.with_suffix(".lock").open("a") as lock:
        while not ready.exists():
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                progress.note("Waiting for another job that installs the same packages")
                progress.check()
                time.sleep(0.1)
                continue
            if not ready.exists():
                _build(python, ready, launch, progress)
    return ready.resolve() / "bin" / "python"


def _build(python: str, ready: Path, launch: Launch, progress: Progress) -> None:
    """Each try has a folder of its own, since the pip of a killed launcher may still be writing to the last."""
    requirements = launch.plan.requirements
    env = pip_env(requirements, {**os.environ, **launch.env(launch.plan.groups[0]), "PIP_USER": "0"})

    def run(*argv: str | Path) -> None:
        code, lines = run_program(list(map(str, argv)), env, progress, lambda line: progress.note(f"pip: {line}"))
        if code:
            raise pip_failure(lines)

    progress.note("Installing packages, once for this Python and list")
    for abandoned in ready.parent.glob(f"{ready.name}-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    folder = ready.with_name(f"{ready.name}-{uuid.uuid4().hex[:6]}")
    try:
        run(*python_argv(python, _CREATE), folder)
        (folder / "requirements.txt").write_text("\n".join(requirements), encoding="utf-8")
        run(folder / "bin" / "python", *PIP_INSTALL, folder / "requirements.txt")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    ready.unlink(missing_ok=True)
    ready.symlink_to(folder.name)
