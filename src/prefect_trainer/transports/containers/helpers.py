"""Short-lived containers that do one chore for a job, and containers that serve as locks."""

from __future__ import annotations

import time
import uuid

from prefect_trainer.local import owners
from prefect_trainer.spec.labels import Label
from prefect_trainer.transports.containers.api import Api, Container, ContainerSpec

SINCE = "prefect-trainer.since"
LEASE = 300  # how long a holder on another machine is believed without a running container


def helper_spec(image: str, argv: list[str], labels: dict[str, str], name: str | None = None) -> ContainerSpec:
    name = name or f"prefect-trainer-helper-{uuid.uuid4().hex[:12]}"
    return ContainerSpec(name, image, argv, labels | ownership() | {Label.PART: "helper"})


def ownership() -> dict[str, str]:
    return {Label.OWNER: owners.identify(), SINCE: str(int(time.time()))}


def owner_lives(container: Container) -> bool:
    alive = owners.is_alive(container.labels[Label.OWNER])
    return time.time() - int(container.labels[SINCE]) < LEASE if alive is None else alive


def run_once(api: Api, spec: ContainerSpec, quiet_for: float = 600) -> tuple[int, str]:
    """The exit code and the output. Raises `EngineUnavailable` if it takes too long."""
    container = api.create(spec)
    try:
        api.start(container)
        code = api.wait(container, quiet_for)
        return code, b"".join(api.logs(container, follow=False)).decode(errors="replace")
    finally:
        api.remove(container)
