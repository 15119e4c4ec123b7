"""What a travelling module did at its top level, which a node does not run.

Settings of well-known libraries are repeated there. Other statements whose effect would be lost are warned of.
"""

from __future__ import annotations

import ast
import gc
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

from prefect_trainer.local.debug import ignoring
from prefect_trainer.packaging.definitions import Sources
from prefect_trainer.packaging.module_locations import ModuleLocations, Namespace, is_prefects, owner
from prefect_trainer.packaging.references import names_at_definition

_SEEDS = re.compile(r"(random|numpy|torch|transformers|accelerate|(pytorch_)?lightning|tensorflow|keras)\b.*seed\w*")
_SETTINGS = re.compile(
    r"os\.environ(\.(setdefault|update))?|warnings\.(filterwarnings|simplefilter)|matplotlib\.use"
    r"|logging\.(basicConfig|disable|captureWarnings|(getLogger\.|Logger\.)setLevel)"
    r"|torch\.(set_\w+|use_deterministic_algorithms|backends\.[\w.]+)|numpy\.(seterr|set_printoptions)"
    r"|(torch\.)?multiprocessing\.set_(start_method|sharing_strategy)|jax\.config\.update"
    r"|(transformers|datasets)\.[\w.]*(set_verbosity\w*|disable_progress_bars?)"
)
_NO_LOSS = re.compile(r"builtins\.(print|exit)|sys\.(path|exit)\b.*|site\.addsitedir|.*\.(debug|info|warning|error)")
_LAUNCHERS_OWN = re.compile(
    r"""['"(]((LOCAL_)?(RANK|WORLD_SIZE)|MASTER_\w+|CUDA_VISIBLE_DEVICES|(PET|TRAINER)_\w+)\b"""
)
_SCALARS = (type(None), bool, int, float, str)


def is_plain(value: object, depth: int = 6) -> bool:
    if type(value) in (list, tuple, set, frozenset, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(is_plain(item, depth - 1) for item in items)  # type: ignore[attr-defined]
    return type(value) in _SCALARS


class TopLevels:
    def __init__(self, locations: ModuleLocations, sources: Sources) -> None:
        self.settings: list[dict[str, Any]] = []  # for `_remote.rank.top_level`
        self.moved: dict[int, str] = {}  # by id, the paths that were made from `__file__`, as a node has them
        self._lost: dict[str, list[str]] = {}
        self._locations, self._sources = locations, sources
        self._read: set[str] = set()

    def read_new(self) -> None:
        for name in sorted(self._locations.namespaces.keys() - self._read):
            self._read.add(name)
            namespace = self._locations.namespaces[name]
            if isinstance(file := namespace.get("__file__"), str):
                statements = self._sources.tree(file).body
                self._find_paths(statements, namespace)
                self._sort(statements, namespace, file)

    def warnings(self, imported: set[str]) -> list[str]:
        lost = [
            f"function: the top level of {os.path.basename(file)} does not run on the nodes, so they lack the effect "
            f"of {'; '.join(lines[:5])}{'; and more' if lines[5:] else ''}. If the function needs that, move it into "
            "the function, or give the function as 'file.py:name'."
            for file, lines in self._lost.items()
        ]
        changed = [name for module in sorted(imported) for name in self._changed(sys.modules.get(module))]
        if changed:
            lost.append(
                f"function: {', '.join(changed[:5])} was changed in this process, but the nodes import that module "
                "afresh. Pass the value in `kwargs`, or set it inside the function."
            )
        return lost

    def _changed(self, module: ModuleType | None) -> Iterator[str]:
        """Yield the public constants of a shipped module whose value differs from the one in its source."""
        if not module or not self._locations.is_shipped(module) or self._locations.travels(module.__name__):
            return
        statements = self._sources.tree(module.__file__).body
        mentions = [name for each in statements for name in names_at_definition(each, lazy_annotations=True)]
        for statement in statements:
            name = next(iter(_bound(statement)), "_")
            if isinstance(statement, ast.Assign | ast.AnnAssign) and name[0] != "_" and mentions.count(name) == 1:
                with ignoring(ValueError, TypeError, SyntaxError, KeyError):
                    written, value = ast.literal_eval(statement.value or ""), vars(module)[name]
                    if is_plain(value) and value != written:
                        yield f"{module.__name__}.{name}"

    def _find_paths(self, statements: list[ast.stmt], namespace: Namespace) -> None:
        derived = {"__file__"}
        for statement in _flattened(statements):
            if names_at_definition(statement, lazy_annotations=True) & derived:
                derived |= _bound(statement)
        for value in _parts([namespace[name] for name in derived if name in namespace]):
            if (
                isinstance(value, str | Path)
                and os.path.isabs(value)
                and (there := self._locations.on_node(str(value)))
            ):
                self.moved[id(value)] = there

    def _sort(self, statements: list[ast.stmt], namespace: Namespace, file: str) -> None:
        reached, seeded = _line_reached(namespace), ""
        for top in statements:
            is_guard = isinstance(top, ast.If) and "__name__" in names_at_definition(top.test, lazy_annotations=True)
            if is_guard and namespace["__name__"] != "__main__":
                continue
            direct = top.body if is_guard and isinstance(top, ast.If) else [top]
            for statement in [each for each in _flattened([top]) if (each.end_lineno or 0) < reached]:
                target, text = _target(statement, namespace), ast.unparse(statement)
                is_seed = bool(_SEEDS.fullmatch(target))
                is_known = is_seed or bool(_SETTINGS.fullmatch(target))
                if is_known and statement in direct and (setting := self._setting(statement, namespace)):
                    self.settings.append(setting)
                    seeded = target.partition(".")[0] if is_seed else seeded
                elif (is_known or (target and not is_guard)) and not _is_no_loss(target, text):
                    self._lost.setdefault(file, []).append(f"line {statement.lineno}, `{_shown(statement, target)}`")
                elif seeded and not is_guard and _may_draw(statement, namespace):
                    self._lost.setdefault(file, []).append(f"line {statement.lineno} on the seeded random generator")

    def _setting(self, statement: ast.stmt, namespace: Namespace) -> dict[str, Any] | None:
        """Describe a top-level statement so that a node can repeat it.

        Return None unless it needs nothing but libraries and plain values, and means the same on a node.
        """
        text, values = ast.unparse(statement), {}
        imports: dict[str, tuple[str, str | None]] = {}
        calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
        if _LAUNCHERS_OWN.search(text) or "filename=" in text or "PREFECT_" in text:
            return None
        if not all(_is_pure(_dotted(call.func, namespace)) for call in calls):
            return None
        for name in names_at_definition(statement, lazy_annotations=True) & namespace.keys():
            value = namespace[name]
            if isinstance(value, ModuleType) and not self._locations.travels(value.__name__):
                imports[name] = (value.__name__, None)
            elif callable(value) and not self._locations.travels(getattr(value, "__module__", None)):
                module, _, attribute = _dotted(ast.Name(name), namespace).rpartition(".")
                imports[name] = (module, attribute)
            elif value is os.environ:
                imports[name] = ("os", "environ")
            elif isinstance(value, logging.Logger) or (is_plain(value) and name != "__file__"):
                values[name] = value
            else:
                return None
        return None if any(id(each) in self.moved for each in values.values()) else _entry(text, imports, values)


def _entry(text: str, imports: dict[str, Any], values: Namespace) -> dict[str, Any]:
    return {"text": text, "imports": dict(sorted(imports.items())), "values": dict(sorted(values.items()))}


def _is_pure(function: str) -> bool:
    helpers = r"builtins\.(str|int|float|bool)|logging\.(getLogger|StreamHandler|Formatter)|os\.(getenv|environ\.get)"
    return bool(_SEEDS.fullmatch(function) or _SETTINGS.fullmatch(function) or re.fullmatch(helpers, function))


def _is_no_loss(target: str, text: str) -> bool:
    return is_prefects(target) or bool(_NO_LOSS.fullmatch(target)) or "PREFECT_" in text or "DO_NOT_TRACK" in text


def _shown(statement: ast.stmt, target: str) -> str:
    """Render a statement for a warning, without its arguments, which may be secret."""
    head = statement.value.func if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call) else None
    written = head or next(iter(getattr(statement, "targets", ())), None)
    return f"{ast.unparse(written) if written else target}{'(...)' if head else ' = ...'}"[:80]


def _target(statement: ast.stmt, namespace: Namespace) -> str:
    """Return the full name of what a statement calls or sets for its effect.

    It is empty if the effect travels with a value.
    """
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        called = statement.value.func
        is_method = isinstance(called, ast.Attribute) and isinstance(_root(called, namespace), type)
        return (
            "" if is_method and owner(_root(called, namespace)) == namespace["__name__"] else _dotted(called, namespace)
        )
    for place in getattr(statement, "targets", [getattr(statement, "target", None)]):
        root = _root(place, namespace) if isinstance(place, ast.Attribute | ast.Subscript) else None
        if root is not None and (root is os.environ or owner(root) != namespace["__name__"]):
            return _dotted(place, namespace)
    return ""


def _root(node: ast.expr, namespace: Namespace) -> Any:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return namespace.get(node.id) if isinstance(node, ast.Name) else None


def _dotted(node: ast.expr, namespace: Namespace) -> str:
    if isinstance(node, ast.Subscript | ast.Call):
        return _dotted(node.func if isinstance(node, ast.Call) else node.value, namespace)
    if isinstance(node, ast.Attribute):
        return (base := _dotted(node.value, namespace)) and f"{base}.{node.attr}"
    if not isinstance(node, ast.Name):
        return ""
    value = namespace.get(node.id, vars(sys.modules["builtins"]).get(node.id))
    if value is os.environ or isinstance(value, logging.Logger):
        return "os.environ" if value is os.environ else "logging.Logger"
    if isinstance(value, ModuleType):
        return value.__name__
    if is_prefects(owner(value)) or not hasattr(value, "__name__"):
        return owner(value) if is_prefects(owner(value)) else ""
    module = getattr(value, "__module__", None) or owner(getattr(value, "__self__", None))
    return f"{module.replace('_warnings', 'warnings')}.{getattr(value, '__name__', '')}"


def _may_draw(statement: ast.stmt, namespace: Namespace) -> bool:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return False
    for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
        called = _root(call.func, namespace)
        code = getattr(called.__init__ if isinstance(called, type) else called, "__code__", None)  # type: ignore[misc]
        if re.search(
            r"rand|shuffle|\bnn\b", " ".join([_dotted(call.func, namespace), *(code.co_names if code else ())])
        ):
            return True
    return False


def _flattened(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements, with each `if`, `try`, `with` and loop replaced by those inside it."""
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) or not hasattr(
            statement, "body"
        ):
            yield statement
        else:
            blocks = (getattr(statement, name, []) for name in ("body", "orelse", "finalbody"))
            yield from _flattened([each for block in blocks for each in block])


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _parts(values: list[Any]) -> Iterator[Any]:
    """Yield these values, and what they hold: items, attributes and defaults, a few levels deep."""
    for _ in range(5):
        yield from values
        inner: list[Any] = []
        for value in values[:1000]:
            if isinstance(value, FunctionType):
                inner += [value.__defaults__, value.__kwdefaults__]
            elif isinstance(value, dict | type):
                inner += (value if isinstance(value, dict) else vars(value)).values()
            elif not isinstance(value, ModuleType | Path | str):
                inner += [each for each in gc.get_referents(value) if not isinstance(each, type)]
        values = inner


def _line_reached(namespace: Namespace) -> float:
    """Return the line that a module's top level is running, or infinity if it has finished.

    A script that is launching the job has not run the rest of its lines.
    """
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame:
            if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
                return frame.f_lineno
            frame = frame.f_back
    return float("inf")
