"""Fetching a job's inputs onto the launching machine."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from prefect_trainer.engines.base import Launch
from prefect_trainer.local.home import home
from prefect_trainer.local.waiting import Progress, in_parallel, python_argv, run_program
from prefect_trainer.node import fetch
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import InvalidJob, SetupError

# The rest of a job's variables describe its nodes: HF_HUB_OFFLINE or a path in the image would break the fetch.
_FOR_THE_FETCH = re.compile(r"HF_TOKEN|HF_ENDPOINT|AWS_(?!.*(_FILE|_BUNDLE)$).*")
_FETCH = "from prefect_trainer.node.fetch import main; main(*sys.argv[1:])"


def check_inputs(plan: Plan) -> None:
    for name, source in plan.inputs.items():
        if "://" in source and (advice := fetch.malformed(source) or fetch.missing_extra(source)):
            raise InvalidJob(f"inputs.{name}: {advice}")


def fetch_inputs(launch: Launch, progress: Progress) -> dict[str, Path]:
    given = {name: value for name, value in launch.env(launch.plan.groups[0]).items() if _FOR_THE_FETCH.fullmatch(name)}
    env = {**os.environ, **given, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if "AWS_ACCESS_KEY_ID" in given and "AWS_SESSION_TOKEN" not in given:
        env.pop("AWS_SESSION_TOKEN", None)  # ours belongs to another key
    cache = home("inputs")

    def one(name: str) -> Path:
        source = launch.plan.inputs[name]
        if "://" not in source:
            if not os.path.exists(source):
                raise SetupError(f"inputs.{name}: {source} no longer exists")
            return Path(source)

        def show(line: str) -> None:
            if not line.startswith(str(cache)):
                (progress.warn if line.endswith(fetch.UNCHECKED) else progress.note)(f"Input {name} ({source}): {line}")

        argv = [*python_argv(sys.executable, _FETCH), source, str(cache)]
        code, lines = run_program(argv, env, progress, show)
        if code:
            cause = lines[-1] if lines else f"exit code {code}"
            raise SetupError(f"inputs.{name}: {source}: {cause}", passing=code == fetch.PASSING_FAULT)
        return Path(lines[-1])

    return dict(zip(launch.plan.inputs, in_parallel(one, launch.plan.inputs), strict=True))


def input_paths(inputs: dict[str, Path], work: str) -> dict[str, str]:
    """Where nodes find each input. A single file lies in a folder, so that it keeps its name."""
    return {name: f"{work}/{name}" + (f"/{path.name}" if path.is_file() else "") for name, path in inputs.items()}
