"""The names that a piece of code uses, read from its bytecode or its syntax."""

from __future__ import annotations

import ast
import dis
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from types import CodeType, ModuleType
from typing import Any

from prefect_trainer.local.debug import ignoring
from prefect_trainer.packaging.module_locations import Namespace

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def global_names(code: CodeType, inner_only: bool = False) -> list[str]:
    """List the global names that code reads. `inner_only` leaves out those of a class's own body."""
    loads = _GLOBAL_LOADS[:1] if inner_only else _GLOBAL_LOADS
    return sorted({step.argval for part in code_objects(code) for step in _steps(part) if step.opname in loads})


def looks_names_up(code: CodeType) -> bool:
    """Return whether code may reach any name of its module, as by `globals()[name]`."""
    names = set(global_names(code))
    by_module = "__name__" in names and any("modules" in part.co_names for part in code_objects(code))
    return by_module or bool(names & {"globals", "eval", "exec"})


def submodules(code: CodeType, used: Namespace) -> list[str]:
    """List the loaded submodules that code may reach through the modules that it uses.

    `import a.b` binds only `a`, so `a.b` has to be imported again.
    """
    attributes = {name for part in code_objects(code) for name in part.co_names}
    prefixes = [f"{value.__name__}." for value in used.values() if isinstance(value, ModuleType)]
    return sorted(
        name
        for prefix in prefixes
        for name in list(sys.modules)
        if name.startswith(prefix) and set(name[len(prefix) :].split(".")) <= attributes
    )


def module_attributes(code: CodeType, visible: Namespace) -> Iterator[tuple[ModuleType, str]]:
    """Yield each module and name that code reads as `module.name`, or imports in its own body."""
    for part in code_objects(code):
        steps, variables = _steps(part), dict(visible)
        top: Any = None  # the value that the last step gave, if it is known
        imported: Any = None
        for number, step in enumerate(steps):
            source, top = imported if step.opname == "IMPORT_FROM" else top, None
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
                if isinstance(source, ModuleType) and step.argval in vars(source):
                    yield source, step.argval
                    top = vars(source)[step.argval]
            elif step.opname == "IMPORT_NAME":
                level, names = steps[number - 2].argval, steps[number - 1].argval
                top = imported = _imported(step.argval, level, bool(names), visible.get("__package__"))
            elif step.opname.startswith("STORE_") and isinstance(step.argval, str):
                variables[step.argval] = source
            elif step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", *_GLOBAL_LOADS)):
                top = variables.get(step.argval if isinstance(step.argval, str) else step.argval[-1])


def names_at_definition(node: ast.AST, lazy_annotations: bool) -> set[str]:
    """Return the names that a statement evaluates when it runs, which excludes the bodies of its functions."""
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
                names |= names_at_definition(child, lazy_annotations)
    return names


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _imported(name: str, level: int, has_names: bool, package: str | None) -> ModuleType | None:
    with ignoring(ImportError):
        name = resolve_name("." * level + name, package)
        return sys.modules.get(name if has_names else name.partition(".")[0])
    return None
