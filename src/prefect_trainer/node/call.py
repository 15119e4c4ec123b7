"""Runs a job's function as one rank, and sends back what it returns."""

from __future__ import annotations

import importlib
import inspect
import json
import os
import pickle
import reprlib
import sys
import time
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from prefect_trainer.node import channel, output_dir

ROLES = Path(__file__).parents[2] / "roles"
LARGEST_VALUE = 1 << 20


def _refuse(message: str) -> NoReturn:
    channel.send("setup", message=message)
    time.sleep(60)  # the agent ends us; exiting now would race it with a plain failure
    sys.exit(message)


def _import(reference: str) -> Callable[..., Any]:
    module, _, name = reference.rpartition(":")
    found: Any = reduce(getattr, name.split("."), importlib.import_module(module))
    function: Callable[..., Any] = found.fn if type(found).__module__.startswith("prefect.") else found
    return function


def _unpack(role: str, function: dict[str, Any]) -> Callable[..., Any]:
    ours = "{}.{}".format(*sys.version_info)
    use_pickle = function["pickle"] and ours == function["python"]
    if not use_pickle and function["why_no_source"]:
        _refuse(
            f"function: it comes from Python {function['python']} and this node has Python {ours}, so it must travel "
            f"as source, but {function['why_no_source']}. Use a matching image, or name it as 'file.py:name'."
        )
    loaded: Callable[..., Any] = pickle.loads((ROLES / f"{role}.{'pickle' if use_pickle else 'source'}").read_bytes())
    _make_importable(getattr(loaded, "__globals__", {}), function["package_needs_prefect"])
    return loaded


def _make_importable(namespace: dict[str, Any], package_needs_prefect: bool) -> None:
    """Let pickle find what travelled with the function, as `torch.save(model)` needs, without importing its module."""
    name = namespace.get("__name__", "")
    if name == "__main__":
        vars(sys.modules[name]).update({key: value for key, value in namespace.items() if not key.startswith("__")})
    elif name:
        package = name.partition(".")[0]
        if package_needs_prefect and package != name:
            _stand_in(package, {}, is_package=True)
        _stand_in(name, namespace, is_package=namespace.get("__file__", "").endswith("__init__.py"))


def _stand_in(name: str, namespace: dict[str, Any], is_package: bool) -> None:
    """A module that gives way to the real one when it is asked for anything else."""

    def from_real_module(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        if sys.modules.get(name) is module:
            del sys.modules[name]
        return getattr(importlib.import_module(name), attribute)

    module = ModuleType(name)
    vars(module).update(namespace, __getattr__=from_real_module)
    if is_package:
        module.__path__ = [os.path.join(entry, *name.split(".")) for entry in sys.path]
    sys.modules.setdefault(name, module)


def _send(value: Any, secrets: list[str]) -> None:
    """Training is over by now, so a value that cannot travel is warned of rather than failed."""
    try:
        text = json.dumps(value, default=channel.plain)
    except (TypeError, ValueError, RecursionError) as error:
        _warn(f"The return value is not JSON ({error}), so it comes back as text.")
        text = json.dumps(reprlib.repr(value) if isinstance(error, RecursionError) else repr(value))
    if len(text) > LARGEST_VALUE:
        from prefect_trainer.node.text import Masker

        path = output_dir() / f"value-{channel.rank()}.json"
        path.write_text(json.dumps(Masker(secrets)(json.loads(text))) if secrets else text)
        _warn(f"The return value is over 1 MiB, so it is in the output folder as {path.name}.")
        text = "null"
    channel.send("value", value=json.loads(text))


def _warn(text: str) -> None:
    print(text, file=sys.stderr)
    channel.send("notice", text=text)


def main() -> None:
    role = os.environ["TRAINER_ROLE"]
    recipe = json.loads((ROLES / f"{role}.json").read_bytes())
    function = recipe["function"]
    secrets = [os.environ.get(name, "") for name in json.loads(os.environ[channel.MASKED])]
    value = (_import(function) if isinstance(function, str) else _unpack(role, function))(**recipe["kwargs"])
    if inspect.iscoroutine(value):
        import asyncio

        value = asyncio.run(value)
    _send(value, secrets)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
