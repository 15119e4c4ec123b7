"""Making a forked process what a cold start would have made."""

from __future__ import annotations

import builtins
import os
import sys
from importlib import machinery, util
from types import CodeType
from typing import Any

from prefect_trainer._remote.rank import channel, hooks, imports

# Libraries in C read these as they are loaded, where we do not see it.
_READ_NATIVELY = ("OMP_", "MKL_", "OPENBLAS_", "KMP_", "GOMP_", "TORCH_CPP_LOG", "TORCH_DISTRIBUTED_DEBUG", "TF_CPP_")


def begin(argv: list[str], env: dict[str, str], folder: str, read: dict[str, set[str]]) -> CodeType:
    """Set up a forked process as Python would for `argv`, and return the code of `__main__`.

    `argv` is Python's own command line. `read` has the variables that each package has read.
    """
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    _seed_afresh()
    imports.is_forked = True
    del sys.path[0]
    hooks.install()
    if "RANK" in env:
        _warn_of_late_variables(env, read)
    sys.path_importer_cache.clear()  # folders may have changed since the last attempt
    if hasattr(sys, "orig_argv"):
        sys.orig_argv = list(argv)
    main = vars(sys.modules["__main__"])
    if argv[1] == "-c":
        sys.argv[:] = ["-c", *argv[3:]]
        sys.path.insert(0, "")
        return compile(argv[2], "<string>", "exec", dont_inherit=True)
    if argv[1] == "-m":
        sys.argv[:] = ["-m", *argv[3:]]
        sys.path.insert(0, os.getcwd())
        return _module(argv[2], main)
    sys.argv[:], path = argv[1:], os.path.abspath(argv[1])
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main.update(__file__=path, __cached__=None, __loader__=machinery.SourceFileLoader("__main__", path))
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def _module(name: str, main: dict[str, Any]) -> CodeType:
    spec: Any = util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = util.find_spec(name := f"{name}.__main__")
    if not spec:
        sys.exit(f"{sys.executable}: No module named {name}")
    sys.argv[0] = spec.origin
    main.update(
        __file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader, __package__=spec.parent, __spec__=spec
    )
    code: CodeType = spec.loader.get_code(spec.name)
    return code


def _seed_afresh() -> None:
    """Reseed NumPy and torch after the fork, as Python does for its own `random`."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _warn_of_late_variables(at_start: dict[str, str], read: dict[str, set[str]]) -> None:
    """Warn if the script sets a variable that a preloaded package has read, and then imports that package.

    It watches imports until the script has imported every preloaded package.
    """
    real, awaited = builtins.__import__, dict(read)

    def watching(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level and (names := awaited.pop(package := name.partition(".")[0], None)) is not None:
            changed = (each for each, value in os.environ.items() if at_start.get(each) != value)
            if late := sorted(each for each in changed if each in names or each.startswith(_READ_NATIVELY)):
                text = (
                    f"preload: the script sets {', '.join(late)} before it imports {package}, which is loaded already."
                )
                channel.send("notice", text=f"{text} Set that in the job's `env` instead.")
            if not awaited and builtins.__import__ is watching:
                builtins.__import__ = real
        return real(name, globals, locals, fromlist, level)

    builtins.__import__ = watching
