"""Opening outputs. One on a claim is reached through its cluster."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from prefect_trainer.engines import registry
from prefect_trainer.engines.base import AnyEngine
from prefect_trainer.node.store.addresses import is_store
from prefect_trainer.storage import claim
from prefect_trainer.storage.claim_output import Carriers, ClaimOutput
from prefect_trainer.storage.outputs import FolderOutput, Output
from prefect_trainer.storage.records import Record
from prefect_trainer.storage.store_output import StoreOutput


class Opener(ExitStack):
    """What it has started in a cluster is shared by its outputs, and removed when it is closed."""

    def __init__(self, warn: Callable[[str], object] = lambda _: None) -> None:
        super().__init__()
        self._warn = warn
        self._clusters: dict[str, Carriers] = {}

    def open(
        self, address: str, login: Callable[[], Mapping[str, str]], engine: Callable[[], AnyEngine], image: str
    ) -> Output:
        """A store needs `login`, and a claim needs the `engine`, and an image with Python."""
        if is_store(address):
            return StoreOutput(address, login(), self._warn)
        return self.on_claim(address, engine(), image) if claim.is_address(address) else FolderOutput(Path(address))

    def on_claim(self, address: str, engine: AnyEngine, image: str) -> ClaimOutput:
        cluster = repr([getattr(engine.settings, name) for name in engine.settings.address_fields])
        carriers = cache(lambda claims: self.enter_context(engine.carrier(claims, image)))
        return ClaimOutput(address, self._clusters.setdefault(cluster, carriers))

    def of_job_on_claim(self, record: Record) -> ClaimOutput:
        engine = registry.connect(registry.settings_of(record))
        return self.on_claim(record.place.output, engine, record.plan.groups[0].image or "")
