"""`prefect-trainer runtimes`."""

from __future__ import annotations

import logging
from argparse import Namespace

from prefect_trainer import resolve
from prefect_trainer.catalog.lookup import find_runtime, list_runtimes
from prefect_trainer.cli.output import print_fields, print_json, print_table, show_notes
from prefect_trainer.client import Client
from prefect_trainer.inspection import inspect_runtime
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.runtime import Runtime


def runtimes(arguments: Namespace) -> None:
    catalog = resolve.catalog(arguments.catalog)
    show_notes(logging.WARNING)
    if arguments.packages or arguments.gpus or arguments.image:
        return _look_inside(Client(arguments.backend, catalog), arguments)
    if arguments.name:
        runtime = find_runtime(arguments.name, catalog)
        if arguments.json:
            return print_json(runtime)
        return print_fields({name.capitalize(): value for name, value in runtime if value})
    found = list_runtimes(catalog)
    if arguments.json:
        return print_json(found)
    rows = ((runtime.name, runtime.launcher, runtime.image, _about(runtime)) for runtime in found)
    print_table(("Name", "Launcher", "Image", "Description"), rows)


def _about(runtime: Runtime) -> str:
    return f"Cannot be launched: {runtime.unsupported}" if runtime.unsupported else runtime.description


def _look_inside(client: Client, arguments: Namespace) -> None:
    if not (arguments.name or arguments.image):
        raise InvalidJob("Name the runtime to look inside, as in `prefect-trainer runtimes plain --packages`.")
    show_notes(logging.INFO)  # a pull can take minutes
    contents = inspect_runtime(client, arguments.name or "plain", arguments.image, arguments.gpus)
    if arguments.json:
        return print_json(contents)
    print_fields({"Runtime": contents.runtime, "Image": contents.image, "Python": contents.python})
    if arguments.gpus:
        print()
        print_table(("GPUs",), [(gpu,) for gpu in contents.gpus or ["none that nvidia-smi lists"]])
    if arguments.packages or not arguments.gpus:
        print()
        print_table(("Package", "Version"), contents.packages.items())
