"""A callable serialized with its modules, as bytecode or as source. `_remote.rank.modules` loads it.

It is a pickled dict of:
- `callable`: a pickle of it and all that it uses;
- `modules`: for each its `file`, `basics`, `names`, and `spares`, a pickle for each other name that may be asked for;
- `sources`: the text of its definitions, by file;
- `settings`: the top-level statements to repeat.

Each inner pickle is followed by its appendix, which says what to bind, load and set once it has been loaded.
"""

from __future__ import annotations

import dataclasses
import enum
import io
import linecache
import logging
import os
import pickle
import re
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from prefect_trainer._remote.rank import modules
from prefect_trainer.local.debug import ignoring, log_ignored
from prefect_trainer.packaging.module_locations import is_prefects, owner
from prefect_trainer.packaging.picklers import CACHED, PROTOCOL, BytecodePickler, Call, Context, SourcePickler
from prefect_trainer.packaging.top_level import is_plain

LARGEST_SPARE = 1 << 20
# What pickling raises for an object that cannot travel depends on that object.
CANNOT_PICKLE = (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError)
_LOOKS_SECRET = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|_KEY", re.IGNORECASE)
_HARMLESS = (ModuleType, type, FunctionType, CACHED, type(abs), logging.Logger, re.Pattern, Path, enum.Enum)
Name = tuple[str, str]  # a module's, and one in it
PicklerType = type[BytecodePickler] | type[SourcePickler]


class _Bounded(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > LARGEST_SPARE:
            raise pickle.PicklingError("it is too large")
        return super().write(data)


class SerializedCallable:
    def __init__(self, pickler_type: PicklerType, context: Context, function: object) -> None:
        """Pickle the callable. Raises one of `CANNOT_PICKLE` if that is not possible."""
        self._pickler_type, self._context, self._namespaces = pickler_type, context, context.locations.namespaces
        self._arrived: dict[int, int] = {}  # by id, the place of each object that the callable's own pickle names
        self._bound: set[Name] = set()
        self._wanted: set[Name] = set()
        self._open: set[str] = set()
        self._callable = self._dump(function, io.BytesIO(), is_first=True)

    def pickled(self, value: object) -> bytes:
        """Pickle a value that shares the callable's classes, as its `kwargs` do."""
        return self._dump(value, io.BytesIO())

    def close(self) -> bytes:
        spares = self._spares()
        serialized = {
            "callable": self._callable,
            "modules": {name: self._describe(name, spares) for name in self._namespaces},
            "sources": self._excerpts(),
            "settings": self._context.top_levels.settings,
        }
        return pickle.dumps(serialized, PROTOCOL)

    def _excerpts(self) -> dict[str, str]:
        """Return the source excerpts of the files that are not shipped. A shipped file needs none."""
        excerpts = self._context.sources.excerpts()
        return {file: text for file, text in excerpts.items() if not self._context.locations.on_node(file)}

    def _describe(self, module: str, spares: dict[Name, bytes]) -> dict[str, Any]:
        namespace = self._namespaces[module]
        file = namespace.get("__file__")
        return {
            "file": file and (self._context.locations.on_node(file) or os.path.abspath(file)),
            "is_package": "__path__" in namespace,
            "basics": {name: namespace.get(name) for name in ("__package__", "__doc__")},
            "names": [name for name in namespace if name not in modules.OWN_NAMES],
            "spares": {name: pickled for (home, name), pickled in spares.items() if home == module},
        }

    def _dump(self, value: object, buffer: io.BytesIO, is_first: bool = False, name: Name | None = None) -> bytes:
        pickler = self._pickler_type(buffer, self._context, None if is_first else self._elsewhere(value, name))
        pickler.dump(value)
        names = [(*each, found) for each, found in self._members() if is_first and id(found) in pickler.met]
        named = [*pickler.carried, *(found for *_, found in names)] if is_first else []
        self._arrived |= {id(each): index for index, each in enumerate(named)}
        self._bound |= {(module, attribute) for module, attribute, _ in names}
        self._open |= pickler.open_modules
        needs = pickler.needs | {each for each, _ in self._members() if each[0] in pickler.open_modules}
        extras = []
        for definition in list(pickler.carried):
            hints = _annotations(definition)
            needs |= {(definition.__module__, word) for word in _quoted_names(hints)}
            if is_first or name:
                extras += self._extras(definition, hints)
        needs = {(module, attribute) for module, attribute in needs if attribute in self._namespaces.get(module, ())}
        self._wanted |= needs
        pickler.dump({"definitions": named, "names": names, "needs": sorted(needs), "extras": extras})
        return buffer.getvalue()

    def _extras(self, definition: Any, hints: dict[str, Any]) -> list[tuple[Any, str, list[bytes]]]:
        """Pickle the attributes that a node can do without, each in its forms from the best down."""
        extras = []
        is_class = isinstance(definition, type)
        if is_class and self._pickler_type is SourcePickler:
            return []
        if is_class and "__firstlineno__" in vars(definition):  # `inspect` needs it, and cloudpickle drops it
            extras.append((definition, "__firstlineno__", [self.pickled(definition.__firstlineno__)]))
        if hints and (not is_class or sys.version_info >= (3, 14)):
            forms = [self.pickled({name: str(getattr(hint, "__name__", hint)) for name, hint in hints.items()})]
            with ignoring(*CANNOT_PICKLE):
                forms.insert(0, self._dump(hints, _Bounded()))
            extras.append((definition, "__annotations__", forms))
        return extras

    def _members(self) -> list[tuple[Name, Any]]:
        return [
            ((module, name), value)
            for module, namespace in self._namespaces.items()
            for name, value in list(namespace.items())
            if name not in modules.OWN_NAMES
        ]

    def _elsewhere(self, root: object, root_name: Name | None) -> Callable[[Any], Call | None]:
        def stand_in(value: Any) -> Call | None:
            if id(value) in self._arrived:
                return Call(modules.arrived, self._arrived[id(value)])
            if not isinstance(value, type | FunctionType) or not self._context.locations.travels(value.__module__):
                return None
            name = (value.__module__, value.__qualname__)
            module = sys.modules.get(name[0])
            namespace = self._namespaces.get(name[0]) or (vars(module) if module else {})
            if namespace.get(name[1]) is not value or (value is root and name == root_name):
                return None
            self._context.locations.meet(namespace)
            self._wanted.add(name)
            return Call(modules.member, *name)

        return stand_in

    def _spares(self) -> dict[Name, bytes]:
        """Pickle the module-level names that the callable's own pickle does not bind, each by itself.

        These are the names that are wanted, and all of a shipped module. One that cannot be pickled is left out.
        """
        spares: dict[Name, bytes] = {}
        tried = set(self._bound)
        secrets = [text.encode(errors="replace") for text in self._secrets()]
        while todo := [(name, value) for name, value in self._members() if name not in tried and self._is_due(name)]:
            for name, value in todo:
                tried.add(name)
                with ignoring(*CANNOT_PICKLE):
                    if not is_prefects(owner(value)) and (name[0] in self._open or self._is_harmless(value, name[0])):
                        pickled = self._dump(value, _Bounded(), name=name)
                        if name[0] in self._open or not any(secret in pickled for secret in secrets):
                            spares[name] = pickled
        return spares

    def _is_due(self, name: Name) -> bool:
        file = self._namespaces[name[0]].get("__file__")
        return name in self._wanted or bool(file and self._context.locations.on_node(file))

    def _is_harmless(self, value: Any, module: str) -> bool:
        """Return whether a value reveals nothing that its module's source does not.

        A value that the callable does not use is shipped only then.
        """
        if (
            isinstance(value, _HARMLESS)
            or owner(value) in ("typing", "types")
            or id(value) in self._context.top_levels.moved
        ):
            return True
        if isinstance(value, str):
            return value in self._text(module)
        if dataclasses.is_dataclass(value) or type(value) in (list, tuple, set, frozenset, dict):
            items = vars(value) if dataclasses.is_dataclass(value) else value
            inner = [*items, *items.values()] if isinstance(items, dict) else list(items)
            return len(inner) < 10_000 and all(self._is_harmless(each, module) for each in inner)
        return is_plain(value) or (owner(value), type(value).__name__) in (("torch", "device"), ("torch", "dtype"))

    def _text(self, module: str) -> str:
        return "".join(linecache.getlines(self._namespaces[module].get("__file__") or ""))

    def _secrets(self) -> list[str]:
        """List the values of environment variables and globals whose names look secret.

        They might get into the pickle of an unused name by way of a default or a class's attribute.
        """
        variables = [*os.environ.items(), *((name, value) for (_, name), value in self._members())]
        return [
            text for name, text in variables if isinstance(text, str) and len(text) >= 8 and _LOOKS_SECRET.search(name)
        ]


def _annotations(definition: Any) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            return annotationlib.get_annotations(definition)
        except Exception:  # they are evaluated only now, and may name what was never imported
            log_ignored()
            return annotationlib.get_annotations(definition, format=annotationlib.Format.STRING)
    found = vars(definition).get("__annotations__") if isinstance(definition, type) else definition.__annotations__
    return dict(found) if isinstance(found, dict) else {}


def _quoted_names(hints: dict[str, Any]) -> set[str]:
    names: set[str] = set()
    for hint in hints.values():
        text = hint.__forward_arg__ if isinstance(hint, typing.ForwardRef) else hint
        names |= set(re.findall(r"\w+", text)) if isinstance(text, str) else set()
        names |= _quoted_names({str(n): each for n, each in enumerate(typing.get_args(hint))})
    return names
