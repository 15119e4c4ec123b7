"""Runs `_remote.agent.exec_client` beside a node, as one more step of its allocation."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from prefect_trainer._remote.protocol.spec import ROLE_RANK, SPEC
from prefect_trainer._remote.slurm import commands
from prefect_trainer._remote.slurm.folder import JobFolder


def main(text: str) -> None:
    folder, attempt, node, flags, arguments = json.loads(text)
    request, env = JobFolder(Path(folder)).request(attempt), commands.clean_env()
    step = next(step for step in request.steps if node in step.nodes)
    for prefix in ("", "APPTAINERENV_", "SINGULARITYENV_"):
        env |= {prefix + name: request.env[node][name] for name in (SPEC, ROLE_RANK)}
    flags += [flag for flag in step.flags if "container" in flag or flag.startswith("--het-group")]
    argv = ["srun", "--quiet", "--overlap", "--nodes=1", "--ntasks=1", "--cpu-bind=none", "--export=ALL", *flags]
    with subprocess.Popen([*argv, *step.python, *arguments], env=env, stderr=subprocess.PIPE) as srun:
        assert srun.stderr
        while data := os.read(srun.stderr.fileno(), 1 << 16):
            os.write(2, re.sub(rb"srun: error: \S+ task 0: .*\n", b"", data))  # the exit code tells that
    sys.exit(srun.returncode)
