"""Where nodes run, behind one interface."""

from __future__ import annotations

from importlib import import_module

from prefect_trainer.engines.base import Engine
from prefect_trainer.spec.backends import BackendSettings


def connect(settings: BackendSettings) -> Engine:
    """Each kind of backend is a module of this package with a `connect`. It is imported only when it is used."""
    engine: Engine = import_module(f"{__name__}.{settings.kind}").connect(settings)
    return engine
