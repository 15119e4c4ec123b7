"""A trainer, as the fields of a `Job`."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from prefect_trainer.kubeflow.torchtune import finetune_kwargs
from prefect_trainer.kubeflow.trainers import PYPI, BuiltinTrainer, CustomTrainer, CustomTrainerContainer, Trainer
from prefect_trainer.kubeflow.views import fine_tunes
from prefect_trainer.local.debug import ignoring
from prefect_trainer.recipes import finetune
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.references import Substitution
from prefect_trainer.spec.runtime import Runtime

FINETUNE = "llm-finetune"
_RESOURCES = {"cpu": "cpus", "memory": "memory", "gpu": "gpus", "nvidia.com/gpu": "gpus"}

# An image's ENTRYPOINT and CMD, or None if they cannot be read.
ImageProgram = Callable[[str], tuple[list[str], list[str]] | None]


def job_fields(
    runtime: Runtime, trainer: Trainer | None, options: dict[str, Any], image_program: ImageProgram
) -> dict[str, Any]:
    """Translate a trainer and its options into the fields of a `Job`.

    What is None is left to the runtime. Kubeflow ships no folder, so neither do we.
    """
    if not isinstance(trainer, Trainer | None):
        raise InvalidJob(f"trainer: {type(trainer).__name__} is not a trainer of {__package__}")
    fields: dict[str, Any] = {"runtime": runtime.name, "code": False}
    if trainer is None or isinstance(trainer, CustomTrainerContainer):
        fields |= _program(runtime, trainer, options, image_program)
    elif options.keys() & {"command", "args"}:
        raise InvalidJob(f"TrainerCommand and TrainerArgs: not for a {type(trainer).__name__}, which has its own")
    elif isinstance(trainer, BuiltinTrainer) != fine_tunes(runtime):
        raise InvalidJob(f"trainer: the runtime {runtime.name} does not run a {type(trainer).__name__}")
    else:
        fields |= _function(trainer) if isinstance(trainer, CustomTrainer) else _fine_tuning(runtime, trainer)
    sizes = trainer.config if isinstance(trainer, BuiltinTrainer) else trainer
    if sizes:
        resources = fields.get("resources", {}) | _resources(sizes.resources_per_node or {})
        fields |= {"nodes": sizes.num_nodes, "resources": resources}
    return {name: value for name, value in fields.items() if value is not None}


def _function(trainer: CustomTrainer) -> dict[str, Any]:
    if not callable(trainer.func):
        raise InvalidJob(f"func: expected a function, found {type(trainer.func).__name__}")
    arguments = trainer.func_args or {}
    as_json = _survives_json(arguments)
    return {
        "function": trainer.func if as_json else partial(trainer.func, **arguments),
        "kwargs": arguments if as_json else None,
        "image": trainer.image,
        "env": trainer.env,
        "packages": trainer.packages_to_install,
        # Left out, so that a mirror in pip's own settings is used.
        "index_urls": None if trainer.pip_index_urls == [PYPI] else trainer.pip_index_urls,
    }


def _survives_json(value: object) -> bool:
    """Return whether a value is unchanged by a round trip through JSON.

    Kubeflow passes arguments as Python text, so tuples, sets and number keys must arrive as they were.
    """
    with ignoring(TypeError, ValueError):
        return bool(json.loads(json.dumps(value)) == value)
    return False


def _fine_tuning(runtime: Runtime, trainer: BuiltinTrainer) -> dict[str, Any]:
    kwargs = {"kwargs": finetune_kwargs(trainer.config)}
    if runtime.function == finetune.FUNCTION:
        return kwargs
    # A torchtune runtime gives its model, data set and resources. Its image and recipe are not used.
    return kwargs | {"runtime": FINETUNE} | {name: runtime.defaults.get(name, {}) for name in ("inputs", "resources")}


def _program(
    runtime: Runtime, trainer: CustomTrainerContainer | None, options: dict[str, Any], image_program: ImageProgram
) -> dict[str, Any]:
    substitution = Substitution(runtime.env)
    env = (
        {name: substitution.define(name, str(value)) for name, value in (trainer.env or {}).items()} if trainer else {}
    )
    fields = {"image": trainer.image, "env": env} if trainer else {}
    command, args = options.get("command"), options.get("args")
    if isinstance(command, str) or isinstance(args, str):
        raise InvalidJob("TrainerCommand and TrainerArgs: expected a list with one item for each argument")
    command, args = ([substitution.of(str(word)) for word in words or ()] for words in (command, args))
    command = command or runtime.command
    if not command and (found := image_program(trainer.image if trainer else runtime.image or "")):
        command, args = found[0], args or found[1]
    elif not command:
        raise InvalidJob("TrainerCommand: needed, as the image is not on a local engine to read its ENTRYPOINT from")
    return fields | {"command": [*command, *(args or ())]}


def _resources(asked: dict[str, Any]) -> dict[str, Any]:
    for name in asked:
        if name.lower() not in _RESOURCES:
            raise InvalidJob(f"resources_per_node: {name} is not supported. The resources are {', '.join(_RESOURCES)}.")
    return {_RESOURCES[name.lower()]: amount for name, amount in asked.items()}
