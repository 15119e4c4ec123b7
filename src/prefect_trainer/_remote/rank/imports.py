"""Acting on a module once the script has imported it. So we import no framework that the script does not."""

from __future__ import annotations

import sys

from prefect_trainer._remote.rank import gc_pause

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Action = Callable[[ModuleType], object]

_actions: dict[str, list[Action]] = {}
_finders: dict[str, Callable[[str], ModuleSpec | None]] = {}
_holders: dict[tuple[str, str], list[dict[str, Any]]] = {}
is_forked = False  # from a process that has preloaded modules


def after(name: str, action: Action) -> None:
    if name in sys.modules and is_forked:
        _act_late(sys.modules[name], action)
    elif name in sys.modules:
        action(sys.modules[name])
    else:
        _actions.setdefault(name, []).append(action)


def _act_late(module: ModuleType, action: Action) -> None:
    """Apply an action to a preloaded module, and pass the functions that it replaces on to the rest of the package.

    The package's other modules have already imported the old ones.
    """
    before, package = dict(vars(module)), module.__name__.partition(".")[0]
    _act(action, module)
    changed = {name: old for name, old in before.items() if callable(old) and vars(module).get(name, old) is not old}
    for name, old in changed.items():
        for names in holders(package, name):
            if names.get(name) is old:
                names[name] = vars(module)[name]


def holders(package: str, name: str) -> list[dict[str, Any]]:
    """Return the globals of those of a package's modules that have this name.

    The result is cached, since after a fork, looking for them copies many pages.
    """
    if (package, name) not in _holders:
        modules = [each for full_name, each in sys.modules.items() if full_name.partition(".")[0] == package]
        _holders[package, name] = [vars(each) for each in modules if name in getattr(each, "__dict__", ())]
    return _holders[package, name]


def _act(action: Action, module: ModuleType) -> None:
    try:
        action(module)
    except (AttributeError, ImportError) as error:
        from prefect_trainer._remote.rank import channel

        channel.send("notice", text=f"This version of {module.__name__} is not known, and is left as it is: {error}")


def find_with(name: str, finder: Callable[[str], ModuleSpec | None]) -> None:
    _finders[name] = finder


class Finder:
    """The import hook that applies `after` and `find_with`. It comes first on `sys.meta_path`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = _finders[name](name) if name in _finders else None
        if name not in _actions and name not in gc_pause.SLOW_IMPORTS:
            return spec  # type: ignore[no-any-return]
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = spec or (hasattr(finder, "find_spec") and finder.find_spec(name, path, target))
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, name)
        return spec or None


class _Loader:
    """A loader that runs a module's actions after importing it.

    It puts the real loader back before the module runs, so that tools find that one.
    """

    def __init__(self, real: Any, name: str) -> None:
        self._real, self._name = real, name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._real, attribute)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        if self._name in gc_pause.SLOW_IMPORTS:
            with gc_pause.Pause():
                self._real.exec_module(module)
        else:
            self._real.exec_module(module)
        for action in _actions.pop(self._name, []):
            _act(action, sys.modules.get(self._name, module))
