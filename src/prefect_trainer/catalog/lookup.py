"""Finding a runtime by its name."""

from __future__ import annotations

from collections.abc import Iterator

from prefect_trainer.catalog.builtin import BUILT_IN
from prefect_trainer.catalog.manifests import runtime_from_manifest
from prefect_trainer.catalog.sources import read_source
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.job import Job
from prefect_trainer.spec.model import suggest
from prefect_trainer.spec.runtime import CatalogSettings, Runtime


def list_runtimes(catalog: CatalogSettings) -> list[Runtime]:
    """List every runtime. Of two with one name, the first wins."""
    found: dict[str, Runtime] = {}
    for runtime in _by_priority(catalog):
        found.setdefault(runtime.name, runtime)
    return list(found.values())


def find_runtime(name: str, catalog: CatalogSettings) -> Runtime:
    """Find a runtime by its name. Sources after the one that has it are not read."""
    known = set()
    for runtime in _by_priority(catalog):
        if runtime.name == name:
            return runtime
        known.add(runtime.name)
    names = ", ".join(sorted(known))
    raise InvalidJob(f"runtime: {name!r} is unknown.{suggest(name, known)} The runtimes are {names}.")


def _by_priority(catalog: CatalogSettings) -> Iterator[Runtime]:
    yield from catalog.runtimes
    for source in catalog.sources:
        yield from read_source(source, catalog)
    yield from BUILT_IN


def runtime_of(job: Job, catalog: CatalogSettings) -> Runtime:
    """Find a job's runtime. One that came in the job's own manifest wins over the catalog's."""
    own = (each for each in own_runtimes(job) if each.name == job.runtime)
    return next(own, None) or find_runtime(job.runtime, catalog)


def own_runtimes(job: Job) -> list[Runtime]:
    """List the runtimes that came in a job's own manifest."""
    return [*map(runtime_from_manifest, job._manifest.runtimes if job._manifest else ())]
