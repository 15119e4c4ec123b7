"""What goes in `train(options=[...])`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from prefect_trainer.spec.errors import InvalidJob


@dataclass
class Name:
    """The job's name, instead of a random one."""

    name: str


@dataclass
class Labels:
    """Labels for all that is created for the job."""

    labels: dict[str, str]


@dataclass
class Annotations:
    """Annotations for the Kubernetes Jobs and their pods."""

    annotations: dict[str, str]


@dataclass
class ActiveDeadlineSeconds:
    """A time limit: the job fails once it has run for this long."""

    seconds: int

    def __post_init__(self) -> None:
        if isinstance(self.seconds, bool) or not isinstance(self.seconds, int) or self.seconds <= 0:
            raise InvalidJob(f"ActiveDeadlineSeconds: {self.seconds!r} is not a whole number of 1 or more")


@dataclass
class TrainerCommand:
    """The program that a `CustomTrainerContainer` runs."""

    command: list[str]


@dataclass
class TrainerArgs:
    """The arguments of the program that a `CustomTrainerContainer` runs."""

    args: list[str]


_OPTIONS = (Name, Labels, Annotations, ActiveDeadlineSeconds, TrainerCommand, TrainerArgs)


def read_options(options: list[Any] | None) -> dict[str, Any]:
    """Collect each option's one field into a dict, by the field's name. Of two of a kind, the later wins."""
    values: dict[str, Any] = {}
    for option in options or ():
        if not isinstance(option, _OPTIONS):
            known = ", ".join(kind.__name__ for kind in _OPTIONS)
            raise InvalidJob(f"options: {type(option).__name__} is not one of {known}, from {__package__}")
        values |= vars(option)
    return values
