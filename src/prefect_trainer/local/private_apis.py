"""Every use of a private API on the launching side. Each has a test, and an upper bound in pyproject.toml."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import Token
from typing import Any


def docker_create_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """What docker-py's `containers.create` makes of its options. It cannot be asked without sending them."""
    from docker.models.containers import _create_container_args  # type: ignore[attr-defined]

    return dict(_create_container_args(options))


def podman_create_payload(options: dict[str, Any]) -> dict[str, Any]:
    """The same, of podman-py."""
    from podman.domain.containers_create import CreateMixin

    return dict(CreateMixin._render_payload(options))


def call_synchronously(method: Any, *arguments: Any) -> Any:
    """Call a method of Prefect's that would give a coroutine inside an async flow, such as `Block.load`."""
    return method(*arguments, _sync=True)


def saved_name(block: Any) -> str | None:
    """The name that a Prefect block was saved under, or loaded by."""
    name: str | None = block._block_document_name
    return name


def enclosing_contexts(context: Any) -> Iterator[Any]:
    """A run context of Prefect's, and each of its kind that it was entered within."""
    while context and context is not Token.MISSING:
        yield context
        context = context._token and context._token.old_value
