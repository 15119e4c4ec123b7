"""TensorFlow, with TF_CONFIG: workers, or a chief, workers and parameter servers."""

from __future__ import annotations

import json
from collections.abc import Collection

from prefect_trainer._remote.launchers import Env, Launcher
from prefect_trainer._remote.protocol.topology import Node, World

TASKS = ("chief", "worker", "ps", "evaluator")


class TensorFlow(Launcher):
    processes_per_node = 1  # it drives all of its node's GPUs
    reuses_address = True

    def services(self, roles: Collection[str]) -> set[str]:
        if "ps" in roles and "chief" in roles:  # the workers too serve the chief for ever
            return {"ps", "worker"}
        return {"ps"} if "worker" in roles else set()

    def objection(self, role: str | None, nodes: int, processes: int, service: bool) -> str | None:
        if role and role not in TASKS and not service:
            return f"roles.{role}: TensorFlow's roles are {', '.join(TASKS)}; others are services"
        if role == "chief" and nodes > 1:
            return "roles.chief.nodes: TensorFlow has one chief. Add workers instead."
        if processes > 1:
            return "processes_per_node: TensorFlow runs one process on each node. Raise nodes instead."
        return None

    def takes_part(self, node: Node) -> bool:
        return not node.group.service or node.group.role in TASKS

    def rank_env(self, world: World, rank: int) -> Env:
        def task(role: str) -> str:
            return "worker" if role == world.nodes[0].group.role == "node" else role

        cluster = {task(role): addresses for role, addresses in world.addresses().items() if task(role) in TASKS}
        me = {"type": task(world.me.group.role), "index": world.me.role_rank}
        return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": me})}


LAUNCHER = TensorFlow()
