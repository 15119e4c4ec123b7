"""Which GPUs go to which node. Pure: the engines say what there is, and what is taken."""

from __future__ import annotations

from typing import NamedTuple

from prefect_trainer.engines.base import Gpus, Waiting
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.spec.errors import SetupError


class Ticket(NamedTuple):
    """A waiting job's turn. No later job gets a GPU that it could use."""

    number: int
    job: str
    gpus: list[str]


def wants_gpus(plan: Plan) -> bool:
    return any(group.resources.gpus for group in plan.groups)


def assign(plan: Plan, present: list[str], usable: list[str]) -> Gpus | None:
    """Each node's GPUs out of `usable`, or None if they do not suffice. Raises if the job can never fit."""
    if usable != present:
        assign(plan, present, present)
    assigned: dict[str, list[str]] = {}
    # Named GPUs go first, or a count could take them.
    for group in sorted(plan.groups, key=lambda group: isinstance(group.resources.gpus, int)):
        taken = {gpu for gpus in assigned.values() for gpu in gpus}
        free = [gpu for gpu in usable if gpu not in taken]
        asked = group.resources.gpus
        if isinstance(asked, int):
            chosen, enough = free[: asked * group.nodes], len(free) >= asked * group.nodes
        else:
            chosen = _named(group, present)
            enough = set(chosen) <= set(free)
        if not enough:
            if usable != present:
                return None
            wanted = " and ".join(_describe(group) for group in plan.groups if group.resources.gpus)
            raise SetupError(
                f"resources.gpus: {wanted} asked, but this engine has {len(present)}, and no two nodes share one. "
                "Lower nodes or gpus."
            )
        share = len(chosen) // group.nodes
        assigned |= {name: chosen[i * share : (i + 1) * share] for i, name in enumerate(group.node_names())}
    return assigned


def place_in_queue(plan: Plan, present: list[str], waiting: list[Ticket]) -> tuple[Ticket, list[Ticket]]:
    """The job's ticket, new if it has none, and the earlier ones that could use any of the same GPUs."""
    groups = [group for group in plan.groups if group.resources.gpus]
    wanted = {
        gpu for each in groups for gpu in (_named(each, present) if isinstance(each.resources.gpus, list) else present)
    }
    new = Ticket(max((each.number for each in waiting), default=0) + 1, plan.id, sorted(wanted))
    own = min((each for each in waiting if each.job == plan.id), default=new)
    earlier = {each.job: each for each in sorted(waiting) if each < own and wanted.intersection(each.gpus)}
    return own, list(earlier.values())


def unreserved(free: list[str], earlier: list[Ticket]) -> list[str]:
    return [gpu for gpu in free if not any(gpu in ticket.gpus for ticket in earlier)]


def held_by(holders: dict[str, str], present: list[str], host: str = "") -> list[str]:
    by_job: dict[str, list[str]] = {}
    for index, gpu in enumerate(present):
        if gpu in holders:
            by_job.setdefault(holders[gpu], []).append(str(index))
    return [f"{job} holds GPU {', '.join(indexes)}{host and f' of {host}'}" for job, indexes in by_job.items()]


def waiting_for(holders: dict[str, str], present: list[str], earlier: list[Ticket]) -> Waiting:
    return waiting_because(held_by(holders, present), earlier)


def waiting_because(reasons: list[str], earlier: list[Ticket]) -> Waiting:
    reasons += [f"it is number {len(earlier) + 1} in the queue, after {earlier[-1].job}"] if earlier else []
    return Waiting(f"Waiting for GPUs: {'; '.join(reasons) or 'another job is taking them'}", len(earlier) + 1)


def _describe(group: Group) -> str:
    asked = group.resources.gpus
    if isinstance(asked, int):
        return f"{_count(group.nodes, 'node')} x {_count(asked, 'GPU')}"
    return f"{'all GPUs' if asked == 'all' else 'GPU ' + ', '.join(asked)} for {group.role}"


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}" if number == 1 else f"{number} {thing}s"


def _named(group: Group, present: list[str]) -> list[str]:
    """`all`, or a list, is shared out evenly: no two nodes get the same GPU."""
    asked = group.resources.gpus
    known = {str(index): gpu for index, gpu in enumerate(present)} | {gpu: gpu for gpu in present}
    names = asked if isinstance(asked, list) else present
    if unknown := [name for name in names if name not in known]:
        raise SetupError(f"resources.gpus: there is no GPU {unknown[0]}; this engine has {len(present)}, from 0.")
    chosen = [known[name] for name in names]
    if len(set(chosen)) < len(chosen):
        raise SetupError("resources.gpus: one GPU is named twice, by its index and by its UUID.")
    if not chosen or len(chosen) % group.nodes:
        raise SetupError(
            f"resources.gpus: {_count(len(chosen), 'GPU')} cannot be shared evenly by {_count(group.nodes, 'node')}. "
            "No two nodes get the same GPU: give a count for each node instead."
        )
    return chosen
