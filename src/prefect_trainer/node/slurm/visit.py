"""Runs `node.visitor` beside a node, as one more step of its allocation."""

from __future__ import annotations

import json
import os
from pathlib import Path

from prefect_trainer.node.slurm import commands
from prefect_trainer.node.slurm.folder import JobFolder
from prefect_trainer.node.spec import ROLE_RANK, SPEC


def main(request: str) -> None:
    folder, attempt, node, flags, arguments = json.loads(request)
    order, env = JobFolder(Path(folder)).order(attempt), commands.clean_env()
    step = next(step for step in order.steps if node in step.nodes)
    for prefix in ("", "APPTAINERENV_", "SINGULARITYENV_"):
        env |= {prefix + name: order.env[node][name] for name in (SPEC, ROLE_RANK)}
    flags += [flag for flag in step.flags if "container" in flag or flag.startswith("--het-group")]
    argv = ["srun", "--quiet", "--overlap", "--nodes=1", "--ntasks=1", "--cpu-bind=none", "--export=ALL", *flags]
    os.execvpe("srun", [*argv, *step.python, *arguments], env)
