"""The bundle that runs a node: the part of this package that is shipped, and how each role's processes are started."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import cloudpickle

from prefect_trainer._remote.protocol.bundle_layout import PACKAGE_FILES, START
from prefect_trainer.local import library
from prefect_trainer.packaging.snapshot import File
from prefect_trainer.packaging.targets import Program

_ENTRY_FILES = {
    START: "from prefect_trainer._remote.setup.start import main\n\nmain()\n",
    "sitecustomize.py": (
        "from prefect_trainer._remote.rank import hooks\n\n"
        "hooks.install()\nhooks.run_shadowed_sitecustomize(__file__)\n"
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
    for package in library.PACKAGES:
        shutil.copytree(library.FOLDER / package, bundle / "prefect_trainer" / package)
    (bundle / "prefect_trainer" / "__init__.py").write_text(library.init_text())
    for name, text in _ENTRY_FILES.items():
        (bundle / name).write_text(text)
