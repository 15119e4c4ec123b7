"""Each job's own small subnet. Docker's default pools run out after about 30 networks."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from ipaddress import IPv4Network, ip_network
from itertools import islice
from typing import Any

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from prefect_trainer.engines.container.settings import ContainerSettings
from prefect_trainer.engines.container.transport.api import Api, Refused
from prefect_trainer.engines.container.transport.specs import BUILT_IN_NETWORKS
from prefect_trainer.local.home import home
from prefect_trainer.local.locks import locked
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import NetworkInUse, SetupError
from prefect_trainer.spec.labels import Label

_SHARED_SIZE = 250  # addresses in a named network that we have to create
_RESERVED = 4  # network, gateway, broadcast, and one for a helper
_TRIES = 64
_TAKEN = re.compile("overlap|already used|conflicts with|in use", re.IGNORECASE)
_IN_USE = re.compile("has active endpoints|network is being used")


def create(api: Api, settings: ContainerSettings, plan: Plan, labels: dict[str, str]) -> None:
    if not settings.network:
        _create(api, settings.subnet_pool, *_wanted(settings, plan, labels))
    elif settings.network not in BUILT_IN_NETWORKS:
        with locked(home() / "networks.lock"):  # Docker before 25 lets two that race share a name
            _create(api, settings.subnet_pool, *_wanted(settings, plan, labels))


@retry(retry=retry_if_exception_type(NetworkInUse), stop=stop_after_delay(2), wait=wait_fixed(0.2), reraise=True)
def remove(api: Api, name: str, job_id: str) -> None:
    """Remove a job's network, or raise `NetworkInUse`.

    Docker can miscount containers that join or leave at once, and then refuses until it is restarted.
    """
    try:
        api.delete(f"/networks/{name}")
    except Refused as error:
        if not _IN_USE.search(str(error)) or api.containers(f"{Label.JOB}={job_id}"):
            raise
        remedy = ", or, if there is none, after Docker's next restart" if api.name == "docker" else ""
        raise NetworkInUse(
            f"The network {name} is left, since {api.name} says that it is in use. The job's nodes are gone. "
            f"`prefect-trainer prune --backend {api.name}` removes it when other containers have left it{remedy}."
        ) from None


def render(api: Api, settings: ContainerSettings, plan: Plan, labels: dict[str, str]) -> list[dict[str, Any]]:
    name, bits, labels = _wanted(settings, plan, labels)
    if name in BUILT_IN_NETWORKS or api.network(name):
        return []
    subnet = f"<a free /{32 - bits} of {settings.subnet_pool}>"
    return [{"network": name, "request": api.network_request(name, subnet, labels)}]


def _wanted(settings: ContainerSettings, plan: Plan, labels: dict[str, str]) -> tuple[str, int, dict[str, str]]:
    """Give the network's name, host bits and labels. A named network has no labels, so it is never removed."""
    size = max(len(plan.node_names()), _SHARED_SIZE if settings.network else 0)
    bits = max(4, (size + _RESERVED - 1).bit_length())
    return (settings.network, bits, {}) if settings.network else (plan.id, bits, labels | {Label.PART: "network"})


def _subnets(pool: IPv4Network, bits: int, name: str) -> Iterator[IPv4Network]:
    """Yield the pool's subnets, starting from one that the name picks.

    So jobs seldom try the same one, and two users who race for one name do.
    """
    count = pool.num_addresses >> bits
    first = random.Random(name).randrange(count or 1)
    for step in range(count):
        yield IPv4Network((pool[((first + step) % count) << bits], 32 - bits))


def _create(api: Api, pool: str, name: str, bits: int, labels: dict[str, str]) -> None:
    if api.network(name):
        return
    taken: list[Any] = []
    free = (each for each in _subnets(IPv4Network(pool), bits, name) if not any(map(each.overlaps, taken)))
    for subnet in islice(free, _TRIES):
        try:
            api.call("POST", "/networks/create", api.network_request(name, str(subnet), labels))
            return
        except Refused as error:
            if api.network(name):
                return
            if not _TAKEN.search(str(error)):
                raise
            taken[:] = [ip_network(text, strict=False) for text in api.subnets() if "." in text]
    raise SetupError(f"subnet_pool: {pool} has no free /{32 - bits} left. Choose a larger or another range.")
