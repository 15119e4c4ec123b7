"""Which of the user's modules travel with a callable, and where their files are on a node."""

from __future__ import annotations

import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

Namespace = dict[str, Any]


def origin(function: Callable[..., Any]) -> tuple[str, Path | None]:
    """Return the function's module, and its file unless it comes from a notebook or a prompt."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    module = function.__module__
    namespace = getattr(function, "__globals__", None) or vars(sys.modules[module])
    file = namespace.get("__file__")
    return module, Path(os.path.abspath(file)) if file and os.path.isfile(file) else None


def is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or file.is_relative_to(
        sysconfig.get_path("stdlib")
    )


def owner(value: object) -> str:
    """Return the name of the module that a value comes from."""
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, type | FunctionType) else type(value)).__module__)


def is_prefects(module: str) -> bool:
    is_shipped = module.startswith(("prefect_trainer.node", "prefect_trainer._remote"))
    return module.partition(".")[0] in ("prefect", "prefect_trainer") and not is_shipped


class ModuleLocations:
    """Decides which modules travel, that is, are pickled by value, and where their files are on a node.

    The callable's own module travels, and so does any of the user's whose import would bring in Prefect.
    """

    def __init__(self, module: str | None, root: Path | None, shipped: Collection[str]) -> None:
        """Start from the callable's `module`. With none, as for the `kwargs` of a named function, nothing travels."""
        self.namespaces: dict[str, Namespace] = {}  # of the modules that `meet` has recorded
        self._module, self._root, self._shipped = module, root, shipped
        self._decided: dict[str, bool] = {}

    def travels(self, name: object) -> bool:
        if not isinstance(name, str) or not self._module:
            return False
        if name not in self._decided:
            self._decided[name] = False  # for modules that import each other
            self._decided[name] = self._decide(name, self._module)
        return self._decided[name]

    def meet(self, namespace: Namespace) -> str | None:
        """Record a travelling module's namespace, and those of its packages, and return the module's name.

        Return None if the module does not travel, or this is not its namespace.
        """
        name = namespace.get("__name__")
        if not isinstance(name, str) or not self.travels(name):
            return None
        if self.namespaces.setdefault(name, namespace) is not namespace:
            return None
        if parent := sys.modules.get(name.rpartition(".")[0]):
            self.meet(vars(parent))
        return name

    def on_node(self, path: str) -> str | None:
        """Return `./NAME`, the path on a node, for a shipped file or a folder that holds some. Otherwise None."""
        if not self._root or not self._shipped or path.startswith("<"):
            return None
        for folder, file in ((self._root, os.path.abspath(path)), (self._root.resolve(), os.path.realpath(path))):
            name = os.path.relpath(file, folder)
            if name == "." or name in self._shipped or any(each.startswith(f"{name}/") for each in self._shipped):
                return f"./{name}"
        return None

    def is_shipped(self, module: ModuleType | None) -> bool:
        file = getattr(module, "__file__", None)
        return isinstance(file, str) and not is_installed(Path(file)) and bool(self.on_node(file))

    def _decide(self, name: str, home: str) -> bool:
        if name.partition(".")[0] in ("prefect_trainer", *sys.stdlib_module_names):
            return False
        module = sys.modules.get(name)
        if name in (home, "__main__") or module is None:
            return True
        file = getattr(module, "__file__", None)
        if not file or (is_installed(Path(file)) and name.partition(".")[0] != home.partition(".")[0]):
            return False
        return _brings_prefect(name) or (_brings_prefect(home) and _imports_from(module, home))


def _brings_prefect(name: str) -> bool:
    parts = name.split(".")
    packages = filter(None, (sys.modules.get(".".join(parts[:end])) for end in range(1, len(parts) + 1)))
    return any(is_prefects(owner(value)) for package in packages for value in list(vars(package).values()))


def _imports_from(module: ModuleType, other: str) -> bool:
    """Return whether `module` holds a value that comes from the module `other`.

    For a package of `other`, modules do not count: it holds its submodules whether it imports them or not.
    """
    is_its_package = other.startswith(f"{module.__name__}.")
    values = [each for each in list(vars(module).values()) if not (is_its_package and isinstance(each, ModuleType))]
    return any(owner(value) == other for value in values)
