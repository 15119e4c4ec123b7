"""Who is who in a job: nodes in order, the ranks on each, and once they have met, where each is."""

from __future__ import annotations

import os

from prefect_trainer._remote.protocol.data import data
from prefect_trainer._remote.protocol.spec import ROLE_RANK, Group, NodeSpec


@data
class Node:
    number: int
    group: Group
    role_rank: int
    ranks: range

    @property
    def name(self) -> str:
        return f"{self.group.role}-{self.role_rank}"


@data
class Member:
    """What a node tells the head when it joins. `port` is free for the job's own use."""

    host: str
    port: int
    gpus: list[str]

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def list_nodes(groups: list[Group]) -> list[Node]:
    """List a job's nodes with their ranks. Services come last, so the ranks that train count from 0 without a gap."""
    nodes: list[Node] = []
    first = 0
    for group in groups:
        count = group.processes if group.per_process else 1
        for index in range(group.nodes):
            nodes.append(Node(len(nodes), group, index, range(first, first + count)))
            first += count
    return nodes


@data
class World:
    """One round, as one node sees it. `members` is in the order of `nodes`."""

    spec: NodeSpec
    nodes: list[Node]
    me: Node
    members: list[Member]

    @property
    def head(self) -> Member:
        return self.members[0]

    @property
    def workers(self) -> list[Node]:
        return [node for node in self.nodes if not node.group.service]

    @property
    def size(self) -> int:
        return self.workers[-1].ranks.stop

    def addresses(self) -> dict[str, list[str]]:
        """Return the nodes' addresses, by role."""
        by_role: dict[str, list[str]] = {}
        for node in self.nodes:
            by_role.setdefault(node.group.role, []).append(self.members[node.number].address)
        return by_role


def find_self(spec: NodeSpec, nodes: list[Node]) -> Node:
    return next(node for node in nodes if node.name == f"{spec.role}-{os.environ[ROLE_RANK]}")
