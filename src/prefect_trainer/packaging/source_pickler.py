"""A pickler that carries the user's functions and classes as source. `node.revive` is its other half."""

from __future__ import annotations
import __future__

import ast
import collections
import dataclasses
import dis
import functools
import importlib
import inspect
import linecache
import pathlib
import pickle
import sys
import typing
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import IO, Any

from prefect_trainer.node import revive

PROTOCOL = 4
_CACHED: type = type(functools.lru_cache(abs))
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef


class _Call:
    """Pickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class SourcePickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], by_value: Callable[[str | None], bool]) -> None:
        super().__init__(file, PROTOCOL)
        self._by_value = by_value
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._parse = functools.cache(_parse)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, CellType):
            filled = value != CellType()
            return revive.cell, (), (value.cell_contents,) if filled else None, None, None, revive.fill_cell
        if isinstance(value, pathlib.Path):  # its module has another name in some versions
            return revive.path, (str(value),)
        if isinstance(value, typing.TypeVar):
            return typing.TypeVar, (value.__name__,)
        if isinstance(value, FunctionType) and ("<" in value.__qualname__ or self._by_value(value.__module__)):
            return self._function(value)
        if isinstance(value, type) and self._by_value(value.__module__):
            return self._class(value)
        if isinstance(value, _CACHED) and self._by_value(value.__module__):
            cached: Any = value
            return revive.cached, (cached.__wrapped__, cached.cache_parameters())
        return NotImplemented

    def _namespace(self, original: dict[str, Any]) -> dict[str, Any]:
        """One for each module, so that its functions still share their globals."""
        basics = {name: value for name, value in original.items() if name in ("__name__", "__package__", "__file__")}
        return self._namespaces.setdefault(id(original), basics)

    def _function(self, function: FunctionType) -> tuple[Any, ...]:
        code = function.__code__
        source = self._source(self._find_function(code), code.co_filename, function.__globals__)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        names = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
        state = (_globals_used(code, function.__globals__), {name: getattr(function, name) for name in names})
        arguments = (source, code.co_name, self._namespace(function.__globals__), cells)
        return revive.function, arguments, state, None, None, revive.fill_function

    def _class(self, cls: type) -> tuple[Any, ...]:
        methods = [method for value in vars(cls).values() if (method := _written_method(value, cls))]
        original = methods[0].__globals__ if methods else vars(sys.modules.get(cls.__module__, ModuleType("")))
        found = self._find_class(cls, methods, original)
        if found is None and issubclass(cls, tuple) and hasattr(cls, "_fields"):
            defaults = getattr(cls, "_field_defaults", {}).values()
            return functools.partial(collections.namedtuple, defaults=list(defaults)), (cls.__name__, cls._fields)
        if found is None:
            raise pickle.PicklingError(f"the source of the class {cls.__qualname__} cannot be found")
        definition, file = found
        source = self._source(definition, file, original)
        # A class inside a function sees that function's variables; its methods and bases still hold them.
        enclosing = {base.__name__: base for base in cls.__bases__ if "<locals>" in base.__qualname__}
        for method in methods:
            enclosing |= inspect.getclosurevars(method).nonlocals
        enclosing.pop("__class__", None)
        visible = {name: value for name, value in (original | enclosing).items() if value is not cls}
        early = _names_at_definition(definition, lazy_annotations=source[3])
        needed = {name: visible[name] for name in sorted(early) if name in visible}
        used = _globals_used(compile(ast.Module([definition], []), file, "exec"), visible, inner_only=True)
        namespace = self._namespace(original)
        namespace = dict(namespace) if enclosing else namespace
        # Plain attributes may have been changed since the class was defined.
        plain = (bool, int, float, str)
        settings = {name: value for name, value in vars(cls).items() if name[0] != "_" and type(value) in plain}
        state = (namespace, used, {} if dataclasses.is_dataclass(cls) else settings)
        return revive.class_, (source, cls.__name__, namespace, needed), state, None, None, revive.fill_class

    def _find_function(self, code: CodeType) -> _Definition:
        candidates = [
            node
            for node in self._parse(code.co_filename)
            if getattr(node, "name", "<lambda>") == code.co_name and _first_line(node) == code.co_firstlineno
        ]
        if len(candidates) != 1:
            cause = "shares its line with another" if candidates else "cannot be found"
            raise pickle.PicklingError(f"the source of {code.co_name} ({code.co_filename}) {cause}")
        return candidates[0]

    def _find_class(
        self, cls: type, methods: list[FunctionType], original: dict[str, Any]
    ) -> tuple[ast.ClassDef, str] | None:
        """Its methods say where it is. Failing those it is in its module's file, or the latest cell that defines it."""
        code = methods[0].__code__ if methods else None
        cells = [name for name in reversed(linecache.cache) if "ipykernel" in name or "ipython-input" in name]
        for file in [code.co_filename] if code else [original["__file__"]] if "__file__" in original else cells:
            for node in reversed(self._parse(file)):
                holds_code = code is None or node.lineno <= code.co_firstlineno <= (node.end_lineno or 0)
                if isinstance(node, ast.ClassDef) and node.name == cls.__name__ and holds_code:
                    return node, file
        return None

    def _source(self, node: _Definition, file: str, original: dict[str, Any]) -> revive.Source:
        first = _first_line(node)
        lines = [line.encode() for line in linecache.getlines(file)[first - 1 : node.end_lineno]]
        lines[-1] = lines[-1][: node.end_col_offset]
        if isinstance(node, ast.Lambda):
            lines[0] = b" " * node.col_offset + lines[0][node.col_offset :]
        return b"".join(lines).decode(), file, first, original.get("annotations") is __future__.annotations


def _parse(file: str) -> list[_Definition]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return []
    return sorted((node for node in ast.walk(tree) if isinstance(node, _Definition)), key=lambda node: node.lineno)


def _first_line(node: _Definition) -> int:
    return min(item.lineno for item in (node, *getattr(node, "decorator_list", ())))


def _written_method(value: Any, cls: type) -> FunctionType | None:
    """The function behind a method, unless it was generated, as a dataclass's are."""
    function = inspect.unwrap(getattr(value, "__func__", None) or getattr(value, "fget", None) or value)
    if isinstance(function, FunctionType) and function.__module__ == cls.__module__:
        return function if linecache.getlines(function.__code__.co_filename) else None
    return None


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _globals_used(code: CodeType, original: dict[str, Any], inner_only: bool = False) -> dict[str, Any]:
    loads = ("LOAD_GLOBAL",) if inner_only else ("LOAD_GLOBAL", "LOAD_NAME")
    codes = list(_code_objects(code))
    names = {step.argval for part in codes for step in dis.get_instructions(part) if step.opname in loads}
    used = {name: original[name] for name in sorted(names) if name in original}
    # `import a.b` binds only `a`, so `a.b` has to be imported again.
    attributes = {name for part in codes for name in part.co_names}
    prefixes = tuple(f"{value.__name__}." for value in used.values() if isinstance(value, ModuleType))
    for name in list(sys.modules):
        if any(name.startswith(prefix) and set(name[len(prefix) :].split(".")) <= attributes for prefix in prefixes):
            used[f"<import {name}>"] = _Call(revive.import_if_present, name)
    return used


def _names_at_definition(node: ast.AST, lazy_annotations: bool) -> set[str]:
    """The names that a class statement evaluates, which those in its methods' bodies are not."""
    if isinstance(node, ast.Name):
        return {node.id}
    names: set[str] = set()
    for field, value in ast.iter_fields(node):
        deferred = field == "body" and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        # A dataclass reads its fields' annotations even when they are lazy.
        if deferred or (
            lazy_annotations and field in ("annotation", "returns") and not isinstance(node, ast.AnnAssign)
        ):
            continue
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                names |= _names_at_definition(child, lazy_annotations)
    return names
