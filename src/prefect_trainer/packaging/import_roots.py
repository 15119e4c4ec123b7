"""Where a node looks for the user's modules, so that imports resolve as they did by hand."""

from __future__ import annotations

import os
import re
import site
import sys
import sysconfig
from pathlib import Path

from prefect_trainer.local.debug import ignoring
from prefect_trainer.packaging import snapshot
from prefect_trainer.packaging.module_locations import is_installed
from prefect_trainer.packaging.snapshot import File
from prefect_trainer.spec.errors import InvalidJob

BORROWED = ".imports"  # in the working directory: modules from the client's roots outside the code
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import|import[ \t]+([\w., \t]+))", re.MULTILINE)


def of_the_launcher(root: Path | None, files: dict[str, File]) -> tuple[list[str], list[str]]:
    """Return the shipped folders on the client's `sys.path`: those before the standard library, and those after it."""
    early: list[str] = []
    late: list[str] = []
    found = early
    for entry in sys.path if root else ():
        if entry == sysconfig.get_path("stdlib"):
            found = late
        name = os.path.relpath(os.path.abspath(entry), root)
        if any(file.startswith(f"{name}/") for file in files):
            found.append(name)
    return early, late


def packages_in(roots: list[str], files: dict[str, File]) -> dict[str, str]:
    """Map each shipped package to the first of `roots` that has it."""
    found: dict[str, str] = {}
    for root in roots:
        for file in files:
            name, _, rest = file.removeprefix(f"{root}/").partition("/")
            if rest == "__init__.py" and (root == "." or file.startswith(f"{root}/")):
                found.setdefault(name, root)
    return found


def borrow(root: Path, files: dict[str, File]) -> dict[str, File]:
    """Collect the modules that the code imports from folders outside it on the client's `sys.path`.

    Those that would exceed the size limit are left out.
    """
    outside = [folder for folder in _added_roots() if not folder.is_relative_to(root)]
    borrowed: dict[str, File] = {}
    seen = {"prefect_trainer", *sys.stdlib_module_names, *(Path(name).parts[0].removesuffix(".py") for name in files)}
    unread = dict(files) if outside else {}
    while unread:
        names = {word for name, file in unread.items() if name.endswith(".py") for word in _imported(file.content)}
        unread = {}
        for name in sorted(names - seen):
            found = next(filter(None, (_module_files(folder, name) for folder in outside)), {})
            if snapshot.fits(files | borrowed | found):
                unread |= found
                borrowed |= {f"{BORROWED}/{path}": file for path, file in found.items()}
        seen |= names
    return borrowed


def _added_roots() -> list[Path]:
    """List the folders that the user has added to `sys.path`.

    What is installed, if only as editable or with `--target`, is left out: that is for the image to have.
    """
    listings = [path for folder in site.getsitepackages() for path in Path(folder).glob("*.pth")]
    editable = {line for path in listings for line in path.read_text(errors="replace").splitlines()}
    folders = [Path(os.path.abspath(entry)) for entry in dict.fromkeys(sys.path) if entry not in editable]
    return [each for each in folders if each.is_dir() and not is_installed(each) and not any(each.glob("*.dist-info"))]


def _imported(source: bytes) -> set[str]:
    lists = [(one or several).decode() for one, several in _IMPORT.findall(source)]
    return {word for names in lists for name in names.split(",") for word in re.findall(r"^\s*(\w+)", name)}


def _module_files(folder: Path, name: str) -> dict[str, File]:
    with ignoring(InvalidJob):  # too large, or not ours to read
        if (folder / name / "__init__.py").is_file() and not any((folder / name).rglob("*.so")):
            return snapshot.working_tree(folder, set(), name).files
        if (folder / f"{name}.py").is_file():
            return {f"{name}.py": File.read(folder / f"{name}.py")}
    return {}
