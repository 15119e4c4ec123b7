"""Writes a blueprint's files: the code into `work`, and the bundle that runs the node."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import cloudpickle

import prefect_trainer
from prefect_trainer.node import workdir
from prefect_trainer.planning.planner import Blueprint
from prefect_trainer.spec.errors import InvalidJob

START = "start.py"
_ENTRY_FILES = {
    START: "from prefect_trainer.node.supervisor import main\n\nmain()\n",
    "sitecustomize.py": (
        "from prefect_trainer.node import hooks\n\nhooks.install()\nhooks.run_shadowed_sitecustomize(__file__)\n"
    ),
}
# The shipped `node` comes first; the rest of the package is still found wherever it is installed.
_EXTEND_PATH = """
import os as _os, sys as _sys
__path__ += [p for entry in _sys.path if _os.path.isdir(p := _os.path.join(entry, __name__)) and p not in __path__]
"""


def stage(blueprint: Blueprint) -> None:
    _write_code(blueprint)
    _write_bundle(blueprint)


def _write_code(blueprint: Blueprint) -> None:
    def write(name: str, path: Path) -> None:
        path.write_bytes(blueprint.code[name].content)
        if blueprint.code[name].executable:
            path.chmod(path.stat().st_mode | 0o111)

    digests = {name: file.digest for name, file in blueprint.code.items()}
    try:
        workdir.write_code(blueprint.plan.local_output, digests, write)
    except workdir.LinksOut as error:
        raise InvalidJob(str(error)) from None


def _write_bundle(blueprint: Blueprint) -> None:
    bundle, ours = blueprint.plan.bundle, Path(prefect_trainer.__file__).parent
    shutil.rmtree(bundle, ignore_errors=True)
    shutil.copytree(ours / "node", bundle / "prefect_trainer" / "node")
    shutil.copytree(ours / "recipes", bundle / "prefect_trainer" / "recipes")
    (bundle / "prefect_trainer" / "__init__.py").write_text((ours / "__init__.py").read_text() + _EXTEND_PATH)
    for name, text in _ENTRY_FILES.items():
        (bundle / name).write_text(text)
    (bundle / "roles").mkdir()
    for role, recipe in blueprint.recipes.items():
        facts = {"argv": recipe.argv, "paths": recipe.paths, "function": recipe.function}
        facts |= {"kwargs": blueprint.kwargs[role], "wrapper": blueprint.plan.job.wrapper}
        (bundle / "roles" / f"{role}.json").write_text(json.dumps(facts))
        for suffix, payload in recipe.payloads.items():
            (bundle / "roles" / f"{role}.{suffix}").write_bytes(payload)
        if "pickle" in recipe.payloads:
            shutil.copytree(Path(cloudpickle.__file__).parent, bundle / "cloudpickle", dirs_exist_ok=True)
