"""Finding the addresses at which hosts reach each other. They need not be those that we log in at."""

from __future__ import annotations

import re
from collections.abc import Callable
from ipaddress import IPv4Interface, IPv4Network

from prefect_trainer._remote.host.facts import Facts
from prefect_trainer.engines.common.hosts.connection import Host, Interface
from prefect_trainer.local.waiting import in_parallel
from prefect_trainer.spec.errors import SetupError

CONNECT_TIMEOUT = 4
LOOPBACK = Interface(name="lo", address=IPv4Interface("127.0.0.1/8"), speed=0, is_default=False)
_OF_ONE_MACHINE = re.compile(r"docker|br-|veth|virbr|podman|cni|lxc|lxd")
Network = dict[str, Interface]  # by host


def candidates(interfaces: dict[str, list[Interface]], subnet: str | None) -> list[Network]:
    """List the networks to try, the likeliest first.

    Those are subnets that all hosts are in, by speed; each host's default route; and interfaces of one name.
    """

    def where(fact: Callable[[Interface], object], value: object = True) -> Network:
        return {host: each for host, own in interfaces.items() for each in reversed(own) if fact(each) == value}

    if subnet:
        found = where(lambda each: each.address.ip in IPv4Network(subnet))
        for host in (host for host in interfaces if host not in found):
            own = ", ".join(str(each.address) for each in interfaces[host]) or "no address"
            raise SetupError(f"subnet: {host} is not in {subnet}. It has {own}.")
        return [found]
    first = [each for each in next(iter(interfaces.values())) if not _OF_ONE_MACHINE.match(each.name)]
    first.sort(key=lambda each: (-each.speed, not each.is_default))
    tried = [where(lambda other: other.address.network, each.address.network) for each in first]
    tried.append(where(lambda each: each.is_default))
    tried += [where(lambda other: other.name, each.name) for each in first]
    usable = (each for each in tried if len({interface.address.ip for interface in each.values()}) == len(interfaces))
    return list({repr(each): each for each in usable}.values())


def find(hosts: list[Host], subnet: str | None) -> Network:
    """Find a network on which all hosts reach each other, or raise `SetupError`.

    Every pair is tried both ways, on ports such as NCCL and Gloo take.
    """
    if len(hosts) == 1:
        return {hosts[0].name: LOOPBACK}
    listeners = dict(zip(hosts, in_parallel(lambda host: host.call(Facts.listen), hosts), strict=True))
    failures = []
    for network in candidates({host.name: host.facts.interfaces for host in hosts}, subnet):
        if not (blocked := _blocked(network, listeners)):
            return network
        failures.append(blocked)
    if not failures:
        raise SetupError(f"subnet: {', '.join(host.name for host in hosts)} have no IPv4 network in common. Name one.")
    blocked = min(failures, key=len)
    more = f", and {len(blocked) - 3} more" if blocked[3:] else ""
    advice = "Nodes need every TCP port of each other. Open the firewall, or name another network in `subnet`."
    raise SetupError(f"network: {'; '.join(blocked[:3])}{more}. {advice}")


def _blocked(network: Network, listeners: dict[Host, tuple[int, str]]) -> list[str]:
    def from_one(host: Host) -> list[str]:
        others = {other.name: (str(network[other.name].address.ip), *listeners[other]) for other in listeners}
        del others[host.name]
        faults = host.call(Facts.reach, targets=list(others.values()), timeout=CONNECT_TIMEOUT)
        return [
            f"{host.name} cannot reach {name} at {others[name][0]} ({fault})"
            for name, fault in zip(others, faults, strict=True)
            if fault
        ]

    return [line for lines in in_parallel(from_one, listeners) for line in lines]
