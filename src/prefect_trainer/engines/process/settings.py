"""The settings of the process backend."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from prefect_trainer.spec.backends import BackendSettings
from prefect_trainer.spec.units import Text


class ProcessSettings(BackendSettings):
    kind: ClassVar[str] = "process"

    python: Text | None = Field(
        None, description="The interpreter of the nodes. By default the one that runs the flow."
    )
