"""Each job's own small subnet. Docker's default pools run out after about 30 networks."""

from __future__ import annotations

import ipaddress
import random
import re
from collections.abc import Iterator

from prefect_trainer.engines.container.api import Api, Refused
from prefect_trainer.spec.errors import SetupError

SHARED_SIZE = 250  # addresses in a named network that we have to create
_RESERVED = 4  # network, gateway, broadcast, and one for a helper
_TAKEN = re.compile("overlap|already used|conflicts with|in use", re.IGNORECASE)


def subnets(pool: str, nodes: int) -> Iterator[str]:
    """All that would do, from a random one on: jobs that start together seldom try the same."""
    network = ipaddress.IPv4Network(pool)
    bits = max(4, (nodes + _RESERVED - 1).bit_length())
    count = network.num_addresses >> bits
    first = random.SystemRandom().randrange(count or 1)  # the user may have seeded `random`
    for step in range(count):
        yield f"{network[((first + step) % count) << bits]}/{32 - bits}"


def create(api: Api, name: str, pool: str, nodes: int, labels: dict[str, str]) -> None:
    if api.network(name):
        return
    cause = f"it is too small for {nodes} nodes"
    for subnet in subnets(pool, nodes):
        try:
            api.call("POST", "/networks/create", api.network_request(name, subnet, labels))
            return
        except Refused as error:
            if api.network(name):
                return
            if not _TAKEN.search(str(error)):
                raise
            cause = str(error)
    raise SetupError(f"subnet_pool: {pool} has no free subnet ({cause}). Choose a larger or another range.")
