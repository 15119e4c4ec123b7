"""Repeats the settings that a callable's module made at its top level. `packaging.top_level` has chosen them."""

from __future__ import annotations

import importlib
import os
from contextlib import suppress
from typing import Any

from prefect_trainer._remote.rank import settings


def apply(statements: list[dict[str, Any]]) -> None:
    jobs_own = {name: os.environ[name] for name in settings.read().own_variables if name in os.environ}
    for statement in statements:
        with suppress(ImportError):  # a library that the image lacks needs no setting
            names = {name: _imported(*origin) for name, origin in statement["imports"].items()}
            exec(statement["text"], {**names, **statement["values"]})
        os.environ.update(jobs_own)


def _imported(module: str, attribute: str | None) -> Any:
    found = importlib.import_module(module)
    return getattr(found, attribute) if attribute else found
