"""A runtime: how a framework is launched."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

from prefect_trainer._remote import launchers
from prefect_trainer.spec.fields import Argv, JsonValues, Texts
from prefect_trainer.spec.job import Job
from prefect_trainer.spec.model import Strict, Variable, suggest
from prefect_trainer.spec.units import Duration, Text, seconds

DEFAULT_LAUNCHER = "torchrun"
if TYPE_CHECKING:
    Launcher = str
else:
    Launcher = Literal[(DEFAULT_LAUNCHER, *launchers.names())]


class Runtime(Strict):
    """A name for a launcher and an image."""

    name: Text = Field(description="What jobs put in `runtime`.")
    launcher: Launcher = Field(DEFAULT_LAUNCHER, description="How the processes of a job find each other.")
    image: Text | None = Field(None, description="The image for jobs that name none.")
    description: Text = Field("", description="Shown in the list of runtimes.")
    command: Argv = Field(default_factory=list, description="Runs on each node if the job names nothing to run.")
    function: Text | None = Field(None, description="Or package.module:name, called with the job's kwargs.")
    packages: Texts = Field(default_factory=list, description="pip requirements, added to the job's.")
    env: dict[Variable, Text] = Field(default_factory=dict, description="Variables that the job can override.")
    defaults: JsonValues = Field(default_factory=dict, description="Job fields, for jobs that leave them out.")
    unsupported: Text = Field("", description="Why it cannot be launched. It is then listed, and refused.")
    warnings: Texts = Field(default_factory=list, description="Logged for each job that uses it.")

    @field_validator("function")
    @classmethod
    def _importable(cls, function: str | None) -> str | None:
        if function and not re.fullmatch(r".+:[\w.]+", function):
            raise ValueError(f"{function!r} is not package.module:name")
        return function

    @field_validator("defaults")
    @classmethod
    def _job_fields(cls, defaults: dict[str, Any]) -> dict[str, Any]:
        for name in defaults:
            if name == "runtime" or name not in Job.model_fields:
                raise ValueError(f"{name}: not a job field that a runtime can set.{suggest(name, Job.model_fields)}")
        return defaults

    @model_validator(mode="after")
    def _consistent(self) -> Runtime:
        if self.command and self.function:
            raise ValueError("command and function: give only one")
        return self


class CatalogSettings(BaseModel):
    """Runtimes over the built-in ones."""

    runtimes: list[Runtime] = Field(default_factory=list, description="These win over all others of the same name.")
    sources: Texts = Field(
        default_factory=list,
        description="Folders, files, https:// URLs, github://owner/repo/path or kubernetes://. Earlier ones win.",
    )
    refresh_after: Duration = Field("1h", description="How long a copy of an https or github source is used.")
    fetch_timeout: Duration = Field("30s", description="How long fetching one source may take.")

    @field_validator("fetch_timeout")
    @classmethod
    def _not_zero(cls, value: str) -> str:
        if not seconds(value):
            raise ValueError("must be more than 0")
        return value
