"""The bundle that runs a node: the library's `node` package, and how each role's processes are started."""

from __future__ import annotations

import filecmp
import json
import shutil
from pathlib import Path

import cloudpickle

from prefect_trainer.local import library
from prefect_trainer.local.home import write_whole
from prefect_trainer.node.bootstrap.order import PACKAGE_FILES, START
from prefect_trainer.packaging.snapshot import File
from prefect_trainer.packaging.targets import Program

_ENTRY_FILES = {
    START: "from prefect_trainer.node.bootstrap.start import main\n\nmain()\n",
    "sitecustomize.py": (
        "from prefect_trainer.node import hooks\n\nhooks.install()\nhooks.run_shadowed_sitecustomize(__file__)\n"
    ),
}


def write(bundle: Path, programs: dict[str, Program], package_files: dict[str, File]) -> None:
    shutil.rmtree(bundle, ignore_errors=True)
    (bundle / "roles").mkdir(0o700, parents=True)  # it holds the job's arguments
    for role, program in programs.items():
        facts = {name: value for name, value in vars(program).items() if name not in ("payloads", "warnings")}
        (bundle / "roles" / f"{role}.json").write_text(json.dumps(facts))
        for suffix, payload in program.payloads.items():
            (bundle / "roles" / f"{role}.{suffix}").write_bytes(payload)
        if "pickle" in program.payloads:
            shutil.copytree(Path(cloudpickle.__file__).parent, bundle / "cloudpickle", dirs_exist_ok=True)
    for name, file in package_files.items():
        (path := bundle / PACKAGE_FILES / name).parent.mkdir(parents=True, exist_ok=True)
        file.write(path)
    write_library(bundle)


def has_this_library(bundle: Path) -> bool:
    ours, shipped = library.FOLDER, bundle / "prefect_trainer"
    names = [str(path.relative_to(ours)) for package in library.PACKAGES for path in (ours / package).rglob("*.py")]
    return len(filecmp.cmpfiles(ours, shipped, names)[0]) == len(names) and (shipped / "__init__.py").exists()


def write_library(bundle: Path) -> None:
    ours, shipped = library.FOLDER, bundle / "prefect_trainer"
    shutil.rmtree(shipped, ignore_errors=True)
    for package in library.PACKAGES:
        shutil.copytree(ours / package, shipped / package)
    for name, text in _ENTRY_FILES.items():
        (bundle / name).write_text(text)
    write_whole(shipped / "__init__.py", library.init_text())  # last: it marks it whole
