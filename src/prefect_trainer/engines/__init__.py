"""The engines: where nodes run, behind one interface.

`registry` finds them, and docs/architecture.md says how to add one.
"""

from prefect_trainer._remote.common.secret_names import without_prefects
from prefect_trainer._remote.protocol.spec import HEAD
from prefect_trainer.engines.base import Engine, Finding, Launch, NodeState, Provision, Waiting
from prefect_trainer.engines.process.engine import ProcessEngine
from prefect_trainer.engines.registry import Registration, connect
from prefect_trainer.local.home import home
from prefect_trainer.local.waiting import Progress
from prefect_trainer.outputs.workspace import Workspace
from prefect_trainer.spec.backends import BackendSettings
from prefect_trainer.state.records import Handle

__all__ = [
    "HEAD",
    "BackendSettings",
    "Engine",
    "Finding",
    "Handle",
    "Launch",
    "NodeState",
    "ProcessEngine",
    "Progress",
    "Provision",
    "Registration",
    "Waiting",
    "Workspace",
    "connect",
    "home",
    "without_prefects",
]
