"""A runtime: how a framework is launched."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, Field, model_validator

from prefect_trainer.spec.fields import Argv, JsonValues, Texts
from prefect_trainer.spec.model import Strict, Variable
from prefect_trainer.spec.units import Text

Launcher = Literal["torchrun", "torch-direct", "plain", "tensorflow", "jax", "xgboost", "mpi"]


class Runtime(Strict):
    """A name for a launcher and an image."""

    name: Text = Field(description="What jobs put in `runtime`.")
    launcher: Launcher = Field("torchrun", description="How the processes of a job find each other.")
    image: Text | None = Field(None, description="The image for jobs that name none.")
    description: Text = Field("", description="Shown in the list of runtimes.")
    command: Argv = Field(default_factory=list, description="Runs on each node if the job names nothing to run.")
    function: Text | None = Field(None, description="Or package.module:name, called with the job's kwargs.")
    packages: Texts = Field(default_factory=list, description="pip requirements, added to the job's.")
    env: dict[Variable, Text] = Field(default_factory=dict, description="Variables that the job can override.")
    defaults: JsonValues = Field(default_factory=dict, description="Job fields, for jobs that leave them out.")

    @model_validator(mode="after")
    def _one_target(self) -> Runtime:
        if self.command and self.function:
            raise ValueError("command and function: give only one")
        return self


class CatalogSettings(BaseModel):
    """Runtimes over the built-in ones."""

    runtimes: list[Runtime] = Field(default_factory=list, description="These win over all others of the same name.")
