"""Making imports find the shipped code, in the order in which they would find it by hand."""

from __future__ import annotations

import os
import sys
from functools import partial
from importlib import machinery

from prefect_trainer._remote.rank import imports
from prefect_trainer._remote.rank.settings import Settings


def arrange(settings: Settings, links: str) -> None:
    # PYTHONPATH cannot name a folder with a colon, so the agent has linked to it.
    paths = (os.path.realpath(path) if path.startswith(f"{links}/link-") else path for path in sys.path)
    sys.path[:] = [_shipped(path, settings) for path in paths]
    for root in settings.fallback_paths:
        if root not in sys.path:
            sys.path.append(root)
    for package, root in settings.preferred.items():
        imports.find_with(package, partial(_find, root))


def _find(root: str, name: str) -> machinery.ModuleSpec | None:
    """Find a module as if `root` came just before the installed packages on the path."""
    if name in sys.builtin_module_names:
        return None
    first = sys.path[: next((n for n, path in enumerate(sys.path) if path.endswith("-packages")), len(sys.path))]
    return machinery.PathFinder.find_spec(name, [*first, root])


def _shipped(path: str, settings: Settings) -> str:
    """Map an entry of `sys.path` that is in the live code to its shipped copy.

    An editable install or an inherited PYTHONPATH leads to the live code, which may be edited meanwhile.
    """
    live = settings.live_code
    if not live or not f"{path}/".startswith(f"{live}/") or path.endswith("-packages"):
        return path
    copy = settings.work + path[len(live) :]
    return copy if os.path.isdir(copy) and not path.startswith(f"{os.path.dirname(settings.work)}/") else path
