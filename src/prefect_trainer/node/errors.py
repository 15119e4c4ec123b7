"""The errors that both a node and the launching side raise. `spec.errors` has the rest."""

from __future__ import annotations


class TrainerError(Exception):
    """An error whose message is all that the user needs."""


class SetupError(TrainerError):
    """Something that the nodes need could not be had. A transient fault is worth another attempt."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient
