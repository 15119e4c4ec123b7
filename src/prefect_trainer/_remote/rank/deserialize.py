"""Rebuilds the functions and classes of a callable, from bytecode or from source. Stored jobs name these functions."""

from __future__ import annotations
import __future__

import ast
import builtins
import functools
import importlib
import marshal
import sys
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from prefect_trainer._remote.rank.modules import place

# text (padded so that it stands at its first column), file, first line, `from __future__ import annotations`
Source = tuple[str, str, int, bool]


def code(marshalled: bytes, file: str) -> CodeType:
    """Load marshalled bytecode. The node must have the Python version that made it."""
    loaded: CodeType = marshal.loads(marshalled)
    return _in_file(loaded, place(file)) if file.startswith("./") else loaded


def _in_file(code: CodeType, file: str) -> CodeType:
    constants = tuple(_in_file(each, file) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=constants)


def compiled_function(code: CodeType, namespace: dict[str, Any], cells: dict[str, CellType]) -> FunctionType:
    namespace.setdefault("__builtins__", builtins)
    return FunctionType(code, namespace, code.co_name, None, tuple(cells[free] for free in code.co_freevars))


def _parse(source: Source, expression: bool = False) -> ast.stmt:
    text, file, line, _ = source
    opening, closing = ("(\n", "\n)") if expression else ("if 1:\n" if text[0].isspace() else "\n", "")
    statement = ast.increment_lineno(ast.parse(opening + text + closing, file), line - 2).body[0]
    return statement.body[0] if isinstance(statement, ast.If) else statement


def _compile(statements: list[ast.stmt], source: Source) -> CodeType:
    flags = __future__.annotations.compiler_flag if source[3] else 0
    module = ast.fix_missing_locations(ast.Module(statements, []))
    code: CodeType = compile(module, place(source[1]), "exec", flags, dont_inherit=True)
    return code


def _inner_code(code: CodeType, name: str) -> CodeType:
    inner = [item for item in code.co_consts if isinstance(item, CodeType)]
    found = [item for item in inner if item.co_name in (name, f"<generic parameters of {name}>")][-1]
    return found if found.co_name == name else _inner_code(found, name)


def function(source: Source, name: str, namespace: dict[str, Any], cells: dict[str, CellType]) -> FunctionType:
    """Rebuild a bare function from its source.

    Its definition is compiled and never executed, so its decorators and defaults are not run again.
    """
    outer: Any = ast.parse(f"def outer({', '.join(cells)}): pass").body[0]
    outer.body = [_parse(source, expression=name == "<lambda>")]
    if name != "<lambda>" and name not in cells:
        outer.body.insert(0, ast.Global([name]))  # or a recursive call would look for it in `outer`
    return compiled_function(_inner_code(_inner_code(_compile([outer], source), "outer"), name), namespace, cells)


def fill_function(target: FunctionType, state: tuple[Any, ...]) -> None:
    used, attributes = state[:2]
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
    except NameError:  # from Python 3.14, whose annotations may name what is not defined yet
        exec(_compile([_parse(source)], (*source[:3], True)), namespace)
    finally:
        if absent:
            del sys.modules[module]
    made: type = namespace[name]
    return made


def fill_class(target: type, state: tuple[Any, ...]) -> None:
    namespace, used, attributes = state[:3]
    namespace.update(used)
    for name, value in attributes.items():
        setattr(target, name, value)


def cached(target: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(target)


def path(text: str) -> Path:
    return Path(place(text))


def module_with(module: ModuleType, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)


def import_if_present(name: str) -> None:
    with suppress(ImportError):
        importlib.import_module(name)
