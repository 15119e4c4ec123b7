"""Packing a callable so that it runs where its module cannot be imported.

It is packed twice: by cloudpickle for a node with our Python version, and as source for any other.
"""

from __future__ import annotations

import importlib
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from prefect_trainer.node import revive
from prefect_trainer.packaging.source_pickler import PROTOCOL, SourcePickler
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.fields import function_name

MAX_BYTES = 100 << 20
# cloudpickle's list of by-value modules is global, and Python 3.11's `ast.parse` fails on two threads at once.
_one_at_a_time = threading.Lock()
# What pickling raises for an object that cannot travel depends on that object.
_CANNOT_PICKLE = (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError)


def origin(function: Callable[..., Any]) -> tuple[str, Path | None]:
    """The function's module, and its file unless it comes from a notebook or a prompt."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    module = function.__module__
    namespace = getattr(function, "__globals__", None) or vars(sys.modules[module])
    file = namespace.get("__file__")
    return module, Path(os.path.abspath(file)) if file and os.path.isfile(file) else None


def is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or file.is_relative_to(
        sysconfig.get_path("stdlib")
    )


def pack(function: Callable[..., Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What the node needs to choose between the two forms, and the forms by their file suffix."""
    home = origin(function)
    by_value = cache(partial(_travels_by_value, home=home))
    payloads, why_no_source = {}, None
    try:
        buffer = io.BytesIO()
        with _one_at_a_time:
            SourcePickler(buffer, by_value).dump(function)
        payloads["source"] = buffer.getvalue()
    except _CANNOT_PICKLE as error:
        why_no_source = str(error)
    try:
        pickled, imports_home = _cloudpickle(function, by_value)
        if not (imports_home and payloads):
            payloads["pickle"] = pickled
    except _CANNOT_PICKLE as error:
        if not payloads:
            raise InvalidJob(
                f"function: {function_name(function)} uses something that cannot travel: {error}. "
                "Create it inside the function, or name the function as 'file.py:name'."
            ) from None
    if max(map(len, payloads.values())) > MAX_BYTES:
        raise InvalidJob(f"function: it captures more than {MAX_BYTES >> 20} MiB of data. Pass that through `inputs`.")
    facts = {
        "python": "{}.{}".format(*sys.version_info),
        "pickle": "pickle" in payloads,
        "why_no_source": why_no_source,
        "package_needs_prefect": _uses_prefect(sys.modules.get(home[0].partition(".")[0])),
    }
    return facts, payloads


def _travels_by_value(name: str | None, home: tuple[str, Path | None]) -> bool:
    """The function's own module does, and so does any of the user's whose import would bring in Prefect."""
    if not name or name.partition(".")[0] in ("prefect_trainer", *sys.stdlib_module_names):
        return False
    module = sys.modules.get(name)
    if name in (home[0], "__main__") or module is None:
        return True
    file = getattr(module, "__file__", None)
    if not file or (is_installed(Path(file)) and name.partition(".")[0] != home[0].partition(".")[0]):
        return False
    parts = name.split(".")
    return any(_uses_prefect(sys.modules.get(".".join(parts[:end]))) for end in range(1, len(parts) + 1))


def _uses_prefect(module: ModuleType | None) -> bool:
    for value in list(vars(module).values()) if module else ():
        owner = value if isinstance(value, type | FunctionType) else type(value)
        name = value.__name__ if isinstance(value, ModuleType) else str(owner.__module__)
        if name.partition(".")[0] in ("prefect", "prefect_trainer") and not name.startswith("prefect_trainer.node"):
            return True
    return False


def _cloudpickle(function: Callable[..., Any], by_value: Callable[[str | None], bool]) -> tuple[bytes, bool]:
    """The pickle, and whether loading it would import a by-value module after all."""
    imports_home = False
    registered: list[ModuleType] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            nonlocal imports_home
            name = getattr(value, "__module__", None)
            if isinstance(value, CodeType):  # cloudpickle would drop the file name, and tracebacks their lines
                last = max(line or 0 for _, _, line in value.co_lines())
                lines = linecache.getlines(value.co_filename)[value.co_firstlineno - 1 : last]
                return revive.code, (marshal.dumps(value), "".join(lines))
            if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
                return importlib.import_module, (value.__name__,)
            if isinstance(name, str) and by_value(name):
                if name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(sys.modules[name])
                    registered.append(sys.modules[name])
                # Such as a function under lru_cache, which pickles itself by name.
                imports_home |= not isinstance(value, type | FunctionType) and hasattr(value, "__wrapped__")
            return super().reducer_override(value)

    buffer = io.BytesIO()
    with _one_at_a_time:
        try:
            Pickler(buffer, PROTOCOL).dump(function)
        finally:
            for module in registered:
                cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue(), imports_home
