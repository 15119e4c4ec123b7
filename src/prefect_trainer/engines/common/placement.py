"""Which host and which GPUs go to which node. Pure: the hosts say what there is, and what is taken."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from prefect_trainer.planning.plan import Group, Plan


@dataclass(frozen=True)
class Offer:
    host: str
    present: list[str]
    usable: list[str]
    is_ours: bool = False  # the job holds GPUs there from an earlier attempt
    load: int = 0  # other jobs' nodes
    is_split: bool = False  # `all`, or a list, is shared out among a role's nodes, and is not each one's


class Placement(NamedTuple):
    host: str
    gpus: list[str]


Placements = dict[str, Placement]  # by node


def place(plan: Plan, offers: list[Offer], fixed: dict[str, str] | None = None) -> Placements | None:
    """Give each node a host and GPUs, or return None if the offers do not suffice.

    Nodes get a host each where that fits. `fixed` gives each node's host.
    """
    return _fill(plan, offers, fixed, spread=True) or _fill(plan, offers, fixed, spread=False)


def _fill(plan: Plan, offers: list[Offer], fixed: dict[str, str] | None, spread: bool) -> Placements | None:
    free, placements, nodes_on = {each.host: list(each.usable) for each in offers}, {}, Counter[str]()
    for group in sorted(plan.groups, key=_demand, reverse=True):
        size = None  # with `all`, the first node's count is everyone's
        for index, node in enumerate(group.node_names()):
            options = [
                (each, gpus)
                for each in offers
                if (gpus := _choose(group, index, each, free[each.host])) is not None
                and size in (None, len(gpus))
                and (not fixed or fixed[node] == each.host)
            ]
            if not options:
                return None

            def cost(offer: Offer, has_gpus: bool = bool(group.resources.gpus)) -> tuple[int, ...]:
                """Rank an offer, lowest first.

                GPUs go where the fewest are free, which keeps entire machines for large jobs.
                """
                crowd = nodes_on[offer.host] if spread or not has_gpus else 0
                return crowd, not offer.is_ours, len(free[offer.host]) if has_gpus else offer.load

            offer, gpus = min(options, key=lambda option: cost(option[0]))
            free[offer.host] = [gpu for gpu in free[offer.host] if gpu not in gpus]
            placements[node], size = Placement(offer.host, gpus), len(gpus)
            nodes_on[offer.host] += 1
    return {node: placements[node] for node in plan.node_names()}


def _demand(group: Group) -> tuple[bool, int]:
    """Give the key by which roles are placed. Named GPUs go first, or a count could take them."""
    asked = group.resources.gpus
    return (False, asked) if isinstance(asked, int) else (True, 0)


def _choose(group: Group, index: int, offer: Offer, free: list[str]) -> list[str] | None:
    asked = group.resources.gpus
    if isinstance(asked, int):
        return free[:asked] if len(free) >= asked else None
    chosen = named(group, offer.present)
    if offer.is_split:
        share = len(chosen) // group.nodes
        chosen = chosen[index * share : (index + 1) * share]
    return chosen if chosen and set(chosen) <= set(free) and len(set(chosen)) == len(chosen) else None


def named(group: Group, present: list[str]) -> list[str]:
    """List the GPUs that a role could use, by UUID. A name that is not present stays as it is."""
    known = {str(index): gpu for index, gpu in enumerate(present)}
    asked = group.resources.gpus
    return [known.get(name, name) for name in asked] if isinstance(asked, list) else present if asked else []


def too_few(plan: Plan, offers: list[Offer]) -> str:
    def asked(group: Group) -> str:
        gpus = group.resources.gpus
        each = f"GPU {', '.join(gpus)}" if isinstance(gpus, list) else count(gpus, "GPU")
        is_shared_out = offers[0].is_split and not isinstance(gpus, int)
        return f"{each} for {group.role}" if is_shared_out else f"{count(group.nodes, 'node')} x {each}"

    wanted = " and ".join(asked(group) for group in plan.groups if group.resources.gpus)
    found = ", ".join(f"{each.host} has {len(each.present)}" for each in offers)
    return f"resources.gpus: {wanted} asked, but {found}, and no two nodes share one. Lower nodes or gpus."


def count(number: int | str, thing: str) -> str:
    return f"{number} {thing}" if number == 1 else f"{number} {thing}s"
