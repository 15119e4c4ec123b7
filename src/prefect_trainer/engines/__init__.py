"""The engines: where nodes run, behind one interface.

`registry` finds them, and docs/architecture.md says how to add one.
"""

from prefect_trainer.engines.base import Engine, Launch, NodeState, Provision
from prefect_trainer.engines.process.engine import ProcessEngine
from prefect_trainer.engines.registry import Registration, connect
from prefect_trainer.spec.backends import BackendSettings
from prefect_trainer.state.records import Handle

__all__ = [
    "BackendSettings",
    "Engine",
    "Handle",
    "Launch",
    "NodeState",
    "ProcessEngine",
    "Provision",
    "Registration",
    "connect",
]
