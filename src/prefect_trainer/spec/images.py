"""A container image, as an engine knows it."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Image:
    """An image's id and configuration.

    Nodes are made from its id, so that all of them run the same image even if its name is moved meanwhile.
    """

    id: str
    digest: str = ""
    user: str = ""
    entrypoint: list[str] = field(default_factory=list)
    workdir: str = ""
    python: list[str] = field(default_factory=lambda: ["python3"])  # behind the entry point, if that sets it up
    env: dict[str, str] = field(default_factory=dict)
