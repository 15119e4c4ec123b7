"""All that a pod needs from the launching machine, as one zip file cut into parts that each fit a Secret."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from prefect_trainer.engines.pip import pip_env
from prefect_trainer.node import fetch, pod_order, workdir
from prefect_trainer.packaging.requirements import requirement_lines
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import SetupError

PART = 1_000_000  # leaves room for the entry point in the first Secret's 1 MiB
MAX_LOCAL_INPUTS = 32 << 20


def parts(plan: Plan, env: dict[str, str], launched_at: float | None) -> list[bytes]:
    buffer = io.BytesIO()
    try:
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            _fill(archive, plan, env, launched_at)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"code: it could not be packed: {error}") from None
    whole = buffer.getvalue()
    return [whole[start : start + PART] for start in range(0, len(whole), PART)]


def local_inputs(plan: Plan) -> dict[str, Path]:
    return {name: Path(source) for name, source in plan.inputs.items() if "://" not in source}


def tree(root: Path) -> Iterator[Path]:
    """A file, or a folder and all in it."""
    yield root
    for parent, folders, files in os.walk(root, followlinks=True):
        yield from (path for name in sorted(folders + files) if (path := Path(parent, name)).exists())


def _fill(archive: zipfile.ZipFile, plan: Plan, env: dict[str, str], launched_at: float | None) -> None:
    code = workdir.shipped(plan.local_output)
    inputs = dict(plan.inputs)
    for path in tree(plan.bundle):
        if path.is_file() and "__pycache__" not in path.relative_to(plan.bundle).parts:
            archive.write(path, f"node/{path.relative_to(plan.bundle)}")
    for name in code:
        archive.write(plan.work / name, f"work/{name}")
    for name, root in local_inputs(plan).items():
        inputs[name] = f"inputs/{name}/{root.name}"
        for path in tree(root):
            archive.write(path, f"inputs/{name}/{path.relative_to(root.parent)}")
    modules = {fetch.NEEDS[source.partition("://")[0]][0] for source in plan.inputs.values() if "://" in source}
    clients = {module: requirement_lines([module], plan.job.index_urls) for module in modules}
    installs = [*plan.requirements, *(line for lines in clients.values() for line in lines)]
    order: pod_order.Order = {
        "format": 1,
        "output": plan.output,
        "resume": plan.job.resume,
        "launched_at": launched_at,
        "code": code,
        "pip_env": {name: value for name, value in pip_env(installs, env).items() if value != env[name]},
        "clients": clients,
        "requirements": plan.requirements,
        "inputs": inputs,
    }
    archive.writestr(pod_order.ORDER, json.dumps(order))
