"""The engines that there are: each package beside this file, and each entry point of `prefect_trainer.engines`."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from prefect_trainer.engines.base import AnyEngine
from prefect_trainer.spec.backends import BackendSettings
from prefect_trainer.spec.errors import EngineUnavailable
from prefect_trainer.spec.job import Job
from prefect_trainer.state.records import Record

ENTRY_POINTS = "prefect_trainer.engines"


@dataclass(frozen=True)
class Registration:
    """What is known of an engine without importing its client. `connect` and `block` are `module:name`."""

    settings: type[BackendSettings]
    connect: str  # takes the settings, and gives an `Engine`
    names: Mapping[str, Mapping[str, Any]]  # what may be typed for a backend, with the settings that each stands for
    block: str | None = None  # the Prefect block that holds the settings
    pattern: tuple[str, str] | None = None  # such as `ssh:HOST`, with the setting that takes what follows the colon
    runs_images: bool = False
    runs_bare: bool = False  # with `runs_images`: a job that names no image does not get its runtime's
    local_output: bool = True  # outputs are folders of the client's machine
    usual: tuple[str, ...] = ()  # the names that `doctor` tries when it is given none
    order: int = 100  # in lists and forms. A job with no backend gets the first engine that suits it.
    local_nodes: bool = True  # so the GPUs and shared memory of the client's machine matter


def registrations() -> Iterator[Registration]:
    """Yield every engine's registration.

    Ours come first, so that finding one of them costs no search through the installed packages.
    """
    yield from _built_in()
    yield from _added()


def of_kind(kind: str) -> Registration:
    for registration in registrations():
        if registration.settings.kind == kind:
            return registration
    raise EngineUnavailable(f"No installed package provides the engine {kind!r}.")


def names() -> list[str]:
    return [name for each in registrations() for name in (*each.names, *(each.pattern or ())[:1])]


def by_name(name: str) -> BackendSettings | None:
    """Give the settings that a backend's name stands for, or None.

    Raises pydantic's error if what follows a colon is not valid.
    """
    prefix, colon, rest = name.partition(":")
    for each in registrations():
        if name in each.names:
            return each.settings(**each.names[name])
        if colon and each.pattern and each.pattern[0].startswith(f"{prefix}:"):
            return each.settings(**{each.pattern[1]: rest})
    return None


def default_for(job: Job) -> BackendSettings:
    needs_images = bool(job.mounts) or job._names_an_image()
    return next(each.settings() for each in registrations() if each.runs_images == needs_images)


def blocks() -> list[type]:
    return [pkgutil.resolve_name(each.block) for each in registrations() if each.block]


def settings_of(record: Record, given: BackendSettings | None = None) -> BackendSettings:
    """Restore the backend that a job was prepared for, with the secrets of the one given."""
    model = of_kind(record.backend_kind).settings
    return model.restored(record.backend, given.hidden() if isinstance(given, model) else {})


def connect(settings: BackendSettings) -> AnyEngine:
    engine: AnyEngine = pkgutil.resolve_name(of_kind(settings.kind).connect)(settings)
    return engine


@cache
def _built_in() -> list[Registration]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    packages = (module.name for module in modules if module.ispkg and module.name != "common")
    return sorted((import_module(f"{__package__}.{name}").ENGINE for name in packages), key=lambda each: each.order)


@cache
def _added() -> list[Registration]:
    from importlib.metadata import entry_points

    found = []
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            found.append(entry.load())
        except Exception as error:  # whatever is wrong with another package, the other engines work
            logging.getLogger("prefect_trainer").warning("The engine %s is left out: %r", entry.value, error)
    return sorted(found, key=lambda each: each.order)
