"""Rebuilds functions and classes that travelled as source. Bytecode does not carry across Python versions."""

from __future__ import annotations
import __future__

import ast
import functools
import importlib
import linecache
import marshal
import sys
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

# text (padded so that it stands at its first column), file, first line, `from __future__ import annotations`
Source = tuple[str, str, int, bool]


def _show_in_tracebacks(text: str, file: str, line: int) -> None:
    lines = linecache.cache.setdefault(file, (0, None, [], file))[2]  # type: ignore[misc]
    lines.extend(["\n"] * (line - 1 + len(text.splitlines()) - len(lines)))
    lines[line - 1 : line - 1 + len(text.splitlines())] = (text + "\n").splitlines(keepends=True)[
        : len(text.splitlines())
    ]


def code(marshalled: bytes, text: str) -> CodeType:
    """For a node with the same Python version."""
    loaded: CodeType = marshal.loads(marshalled)
    _show_in_tracebacks(text, loaded.co_filename, loaded.co_firstlineno)
    return loaded


def _parse(source: Source, expression: bool = False) -> ast.stmt:
    text, file, line, _ = source
    _show_in_tracebacks(text, file, line)
    opening, closing = ("(\n", "\n)") if expression else ("if 1:\n" if text[0].isspace() else "\n", "")
    statement = ast.increment_lineno(ast.parse(opening + text + closing, file), line - 2).body[0]
    return statement.body[0] if isinstance(statement, ast.If) else statement


def _compile(statements: list[ast.stmt], source: Source) -> CodeType:
    flags = __future__.annotations.compiler_flag if source[3] else 0
    module = ast.fix_missing_locations(ast.Module(statements, []))
    code: CodeType = compile(module, source[1], "exec", flags, dont_inherit=True)
    return code


def _inner_code(code: CodeType, name: str) -> CodeType:
    return [item for item in code.co_consts if isinstance(item, CodeType) and item.co_name == name][-1]


def function(source: Source, name: str, namespace: dict[str, Any], cells: dict[str, CellType]) -> FunctionType:
    """The bare function. It is compiled and never executed, so its decorators and defaults are not run again."""
    outer: Any = ast.parse(f"def outer({', '.join(cells)}): pass").body[0]
    outer.body = [_parse(source, expression=name == "<lambda>")]
    if name != "<lambda>" and name not in cells:
        outer.body.insert(0, ast.Global([name]))  # or a recursive call would look for it in `outer`
    code = _inner_code(_inner_code(_compile([outer], source), "outer"), name)
    return FunctionType(code, namespace, name, None, tuple(cells[free] for free in code.co_freevars))


def fill_function(target: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    used, attributes = state
    target.__globals__.update(used)
    for name, value in attributes.items():
        setattr(target, name, value)


def cell() -> CellType:
    return CellType()


def fill_cell(target: CellType, state: tuple[Any]) -> None:
    target.cell_contents = state[0]


def class_(source: Source, name: str, namespace: dict[str, Any], needed: dict[str, Any]) -> type:
    namespace.update(needed)
    module = namespace["__name__"]
    absent = module not in sys.modules
    if absent:  # dataclasses look their module up
        vars(sys.modules.setdefault(module, ModuleType(module))).update(namespace)
    try:
        exec(_compile([_parse(source)], source), namespace)
    finally:
        if absent:
            del sys.modules[module]
    made: type = namespace[name]
    return made


def fill_class(target: type, state: tuple[dict[str, Any], dict[str, Any], dict[str, Any]]) -> None:
    namespace, used, attributes = state
    namespace.update(used)
    for name, value in attributes.items():
        setattr(target, name, value)


def cached(target: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(target)


def path(text: str) -> Path:
    return Path(text)


def import_if_present(name: str) -> None:
    with suppress(ImportError):
        importlib.import_module(name)
