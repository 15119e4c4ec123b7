"""The one program that installs packages, on every backend: `python installer.py REQUEST`.

It imports nothing of ours, so that it runs in any image. `packages` writes the request, and explains a failure.
"""

from __future__ import annotations

import glob
import importlib.util
import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from urllib.parse import quote

BAD_REQUEST = 78
_PIP = ["-m", "pip", "install", "--no-input", "--disable-pip-version-check", "--progress-bar=off", "-r"]
_DEFAULTS = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}


def make_overlay(folder: str) -> str:
    """Make a virtual environment that also sees this interpreter's packages and programs, and give its Python."""
    import venv

    # `--system-site-packages` would skip the packages of an interpreter that is itself in a virtual environment.
    venv.create(folder, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
    ours = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    with open(f"{glob.glob(glob.escape(folder) + '/lib/*/site-packages')[0]}/~base.pth", "w") as file:
        file.writelines(f"import site; site.addsitedir({path!r})\n" for path in ours)
    for program in glob.glob(glob.escape(sysconfig.get_path("scripts")) + "/*"):
        _wrap(program, folder)
    return f"{folder}/bin/python"


def _wrap(program: str, folder: str) -> None:
    """Give the overlay a wrapper that runs an installed program with the overlay's Python.

    Otherwise a program such as torchrun would start the Python that lacks the new packages.
    """
    wrapper = os.path.join(folder, "bin", os.path.basename(program))
    if not os.path.isfile(program) or not os.access(program, os.R_OK) or os.path.lexists(wrapper):
        return
    with open(program, "rb") as source:
        if not source.readline(4096).startswith(b"#!" + os.fsencode(f"{os.path.dirname(sys.executable)}/python")):
            return
    with open(wrapper, "w") as file:
        file.write(f'#!/bin/sh\nexec {shlex.join([f"{folder}/bin/python", program])} "$@"\n')
    os.chmod(wrapper, 0o755)


def main(request_file: str) -> int:
    with open(request_file) as file:
        request = json.load(file)
    os.remove(request_file)  # its variables may be secret, and a container is about to become an image
    env, requirements = {**_DEFAULTS, **os.environ, **request["env"]}, "\n".join(request["requirements"])
    # pip pastes a variable into a URL as it is, where a password's `/` or `#` would end the host's name.
    for name in set(re.findall(r"\$\{(\w+)\}", " ".join(re.findall(r"://([^/\s]*)@", requirements)))):
        if name not in env:
            print(f"a URL needs ${{{name}}}. Set it in `secrets`, `env` or `copy_env`.")
            return BAD_REQUEST
        env[name] = quote(env[name].strip(), safe="")
    python = sys.executable
    if request["overlay"]:
        python, env["PIP_USER"] = make_overlay(request["overlay"]), "0"
    env.setdefault("PIP_SRC", os.path.join(request["overlay"] or sys.prefix, "src"))  # for `-e URL`
    with tempfile.TemporaryDirectory() as folder:
        if request["files"] and os.path.isdir(request["files"]):
            shutil.copytree(request["files"], folder, dirs_exist_ok=True)  # a build writes beside its source
        with open(os.path.join(folder, "requirements.txt"), "w", encoding="utf-8") as listing:
            print(requirements, file=listing)
        return subprocess.call([python, *_PIP, listing.name], env=env, cwd=folder)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
