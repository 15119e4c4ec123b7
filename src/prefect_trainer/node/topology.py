"""Who is who in a job: nodes in order, and the ranks on each."""

from __future__ import annotations

from typing import NamedTuple

from prefect_trainer.node.protocol import NodeSpec


class Node(NamedTuple):
    number: int
    role: str
    role_rank: int
    host: str
    ranks: range
    service: bool

    @property
    def name(self) -> str:
        return f"{self.role}-{self.role_rank}"


class Topology:
    """Services come last, so the ranks that train count from 0 without a gap."""

    def __init__(self, spec: NodeSpec, role_rank: int) -> None:
        self.spec = spec
        self.nodes: list[Node] = []
        first = 0
        for group in spec["groups"]:
            count = group["processes"] if group["per_process"] else 1
            for index in range(group["nodes"]):
                host = spec["hosts"].format(role=group["role"], index=index)
                ranks = range(first, first + count)
                self.nodes.append(Node(len(self.nodes), group["role"], index, host, ranks, group["service"]))
                first += count
        self.group = next(group for group in spec["groups"] if group["role"] == spec["role"])
        self.me = next(node for node in self.nodes if (node.role, node.role_rank) == (spec["role"], role_rank))
        self.workers = [node for node in self.nodes if not node.service]
        self.world_size = self.workers[-1].ranks.stop
