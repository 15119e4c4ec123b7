"""Copying our s3fs, with all that it imports, into a bundle. Its compiled parts are optional, and are left out."""

from __future__ import annotations

import shutil
from importlib.metadata import Distribution, distribution
from pathlib import Path, PurePath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from prefect_trainer._remote.store import shipped_client

_SERVICES = ("s3", "sts", "sso", "sso-oidc", "signin")  # of botocore's hundreds
_COMPILED = (".so", ".pyd", ".dylib", ".c", ".pyx", ".pyi")


def write(bundle: Path) -> None:
    folder = bundle / shipped_client.NAME
    for package in _closure("s3fs", {}).values():
        for name in filter(_is_needed, package.files or ()):
            if (source := Path(str(package.locate_file(name)))).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, folder / name)  # with its time, so that its bytecode stays valid
    (folder / shipped_client.MADE_FOR).write_text(shipped_client.THIS_PYTHON)


def _closure(name: str, found: dict[str, Distribution]) -> dict[str, Distribution]:
    if (key := canonicalize_name(name)) not in found:
        found[key] = distribution(name)
        for needed in map(Requirement, found[key].requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": ""}):
                _closure(needed.name, found)
    return found


def _is_needed(name: PurePath) -> bool:
    if name.parts[:2] == ("botocore", "data") and len(name.parts) > 3:
        return name.parts[2] in _SERVICES
    return name.suffix not in _COMPILED and not {"..", "tests"} & set(name.parts)
