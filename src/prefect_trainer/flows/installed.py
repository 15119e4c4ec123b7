"""A flow that lives in an installed package."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.types.entrypoint import EntrypointType

from prefect_trainer.flows.parameters import storable
from prefect_trainer.reporting import tracebacks

P = ParamSpec("P")
R = TypeVar("R")


class InstalledFlow(Flow[P, R]):
    """Its deployments name it by module. Prefect's default, the path of its file, is of no use on another machine."""

    def with_options(self, **options: Any) -> Flow[P, R]:
        changed = super().with_options(**options)
        changed.__class__ = type(self)
        return changed

    def to_deployment(self, *args: Any, **options: Any) -> Any:
        return super().to_deployment(*args, **_deployable(options))

    async def ato_deployment(self, *args: Any, **options: Any) -> Any:
        return await super().ato_deployment(*args, **_deployable(options))


def _deployable(options: dict[str, Any]) -> dict[str, Any]:
    parameters = {name: storable(name, value) for name, value in (options.get("parameters") or {}).items()}
    return options | {"entrypoint_type": EntrypointType.MODULE_PATH, "parameters": parameters}


def installed_flow(**options: Any) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """We check the parameters ourselves, so that bad input raises `InvalidJob` with its file, field and cause."""
    tracebacks.keep_quiet()
    return lambda function: InstalledFlow(function, validate_parameters=False, **options)
