"""Finding a runtime by its name."""

from __future__ import annotations

from prefect_trainer.planning.builtin import BUILT_IN
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.model import suggest
from prefect_trainer.spec.runtime import CatalogSettings, Runtime


def list_runtimes(catalog: CatalogSettings) -> list[Runtime]:
    """Every runtime; of two with one name, the first stands."""
    found: dict[str, Runtime] = {}
    for runtime in (*catalog.runtimes, *BUILT_IN):
        found.setdefault(runtime.name, runtime)
    return list(found.values())


def find_runtime(name: str, catalog: CatalogSettings) -> Runtime:
    known = {runtime.name: runtime for runtime in list_runtimes(catalog)}
    if name not in known:
        raise InvalidJob(f"runtime: {name!r} is unknown.{suggest(name, known)} The runtimes are {', '.join(known)}.")
    return known[name]
