"""Finding the source of a function or a class."""

from __future__ import annotations
import __future__

import ast
import inspect
import linecache
import pickle
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from prefect_trainer.packaging.module_locations import Namespace

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef


class Sources:
    """Finds definitions in source files, and records which lines are used, as only those are shipped."""

    def __init__(self) -> None:
        self.tree = cache(_parse)
        self._definitions = cache(self._find_all)
        self._used: dict[str, set[int]] = {}

    def function(self, code: CodeType) -> Definition:
        candidates = [
            node
            for node in self._definitions(code.co_filename)
            if getattr(node, "name", "<lambda>") == code.co_name and first_line(node) == code.co_firstlineno
        ]
        if len(candidates) != 1:
            cause = "shares its line with another" if candidates else "cannot be found"
            raise pickle.PicklingError(f"the source of {code.co_name} ({code.co_filename}) {cause}")
        return candidates[0]

    def class_(self, cls: type, namespace: Namespace) -> tuple[ast.ClassDef, str] | None:
        """Find a class's definition and its file, or return None.

        Its methods say where it is. Failing those it is in its module's file, or the latest cell that defines it.
        """
        code = next((method.__code__ for method in written_methods(cls)), None)
        cells = [name for name in reversed(linecache.cache) if "ipykernel" in name or "ipython-input" in name]
        for file in [code.co_filename] if code else [namespace["__file__"]] if "__file__" in namespace else cells:
            for node in reversed(self._definitions(file)):
                holds_code = code is None or node.lineno <= code.co_firstlineno <= (node.end_lineno or 0)
                if isinstance(node, ast.ClassDef) and node.name == cls.__name__ and holds_code:
                    return node, file
        return None

    def use(self, file: str, line: int) -> None:
        self._used.setdefault(file, set()).add(line)

    def excerpts(self) -> dict[str, str]:
        """Return each file's text with the top-level statements that were used, and empty lines for the rest."""
        texts = {}
        for file, used in self._used.items():
            spans = [range(first_line(node), (node.end_lineno or 0) + 1) for node in self.tree(file).body]
            kept = {line for span in spans if any(each in span for each in used) for line in span}
            lines = enumerate(linecache.getlines(file), 1)
            texts[file] = "".join(text if number in kept else "\n" for number, text in lines)
        return {file: text for file, text in texts.items() if text.strip()}

    def _find_all(self, file: str) -> list[Definition]:
        found = (node for node in ast.walk(self.tree(file)) if isinstance(node, Definition))
        return sorted(found, key=lambda node: node.lineno)


def text_of(node: Definition, file: str) -> str:
    """Return a definition's source, padded so that it starts at its original column."""
    lines = [line.encode() for line in linecache.getlines(file)[first_line(node) - 1 : node.end_lineno]]
    lines[-1] = lines[-1][: node.end_col_offset]
    if isinstance(node, ast.Lambda):
        lines[0] = b" " * node.col_offset + lines[0][node.col_offset :]
    return b"".join(lines).decode()


def has_lazy_annotations(namespace: Namespace) -> bool:
    return namespace.get("annotations") is __future__.annotations


def first_line(node: ast.stmt | Definition) -> int:
    return int(min(item.lineno for item in (node, *getattr(node, "decorator_list", ()))))


def written_methods(cls: type) -> list[FunctionType]:
    """List a class's methods, without those that were generated, as a dataclass's are."""
    found = [_function_behind(value) for name, value in vars(cls).items() if name != "__annotate_func__"]
    own = [each for each in found if isinstance(each, FunctionType) and each.__module__ == cls.__module__]
    return [each for each in own if linecache.getlines(each.__code__.co_filename)]


def _function_behind(value: Any) -> Any:
    return inspect.unwrap(getattr(value, "__func__", None) or getattr(value, "fget", None) or value)


def _parse(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return ast.Module([], [])
