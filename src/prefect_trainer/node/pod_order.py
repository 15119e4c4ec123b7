"""What the launching side tells a pod to set up, and the folders that it gives it for that."""

from __future__ import annotations

from typing import TypedDict

SHIPPED = "/trainer/shipped"
SCRATCH = "/trainer/scratch"
CACHE = "/trainer/cache"
READ_ONLY = "/trainer/read-only"  # `scratch` and `cache` once more, for inputs
ORDER = "order.json"


class Order(TypedDict):
    format: int
    output: str  # as users are told it
    resume: bool
    launched_at: float | None  # by the cluster's clock; None for a job that first waits in a queue
    code: dict[str, str]  # name to digest
    pip_env: dict[str, str]
    clients: dict[str, list[str]]  # the requirements that bring a module which fetches inputs
    requirements: list[str]
    inputs: dict[str, str]  # name to URL, or to a path in the archive


class CannotSetUp(Exception):
    def __init__(self, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing
