"""Opening outputs. One on a claim or a host is reached through its engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from prefect_trainer._remote.store.addresses import is_store
from prefect_trainer.engines.base import AnyEngine
from prefect_trainer.outputs import pvc
from prefect_trainer.outputs.base import FolderOutput, Output
from prefect_trainer.outputs.remote_output import HelperPods, HostOutput, RemoteOutput, is_remote
from prefect_trainer.outputs.store_output import StoreOutput


class Opener(ExitStack):
    """What it has started in a cluster is shared by its outputs, and removed when it is closed."""

    def __init__(self, warn: Callable[[str], object] = lambda _: None) -> None:
        super().__init__()
        self._warn = warn
        self._clusters: dict[str, HelperPods] = {}

    def open(
        self, address: str, login: Callable[[], Mapping[str, str]], engine: Callable[[], AnyEngine], image: str
    ) -> Output:
        """A store needs `login`. A host needs the `engine`, and a claim also an image with Python."""
        if is_store(address):
            return StoreOutput(address, login(), self._warn)
        return self.on_engine(address, engine(), image) if is_remote(address) else FolderOutput(Path(address))

    def on_engine(self, address: str, engine: AnyEngine, image: str) -> RemoteOutput:
        if not pvc.is_address(address):
            return HostOutput(address, engine.python_on(address.split("/")[2]))
        cluster = repr([getattr(engine.settings, name) for name in engine.settings.address_fields])
        helper_pods = cache(lambda claims: self.enter_context(engine.helper_pod(claims, image)))
        return pvc.ClaimOutput(address, self._clusters.setdefault(cluster, helper_pods))
