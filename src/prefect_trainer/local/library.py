"""The part of this package that is shipped to nodes."""

from pathlib import Path

FOLDER = Path(__file__).parents[1]
PACKAGES = ("_remote", "node", "recipes")
# The shipped `node` comes first; the rest of the package is still found wherever it is installed.
_EXTEND_PATH = """
import os as _os, sys as _sys
__path__ += [p for entry in _sys.path if _os.path.isdir(p := _os.path.join(entry, __name__)) and p not in __path__]
"""


def init_text() -> str:
    return (FOLDER / "__init__.py").read_text() + _EXTEND_PATH


def files() -> dict[str, bytes]:
    paths = (path for package in PACKAGES for path in (FOLDER / package).rglob("*.py"))
    found = {str(path.relative_to(FOLDER.parent)): path.read_bytes() for path in paths}
    return found | {f"{FOLDER.name}/__init__.py": init_text().encode()}
