"""The variables that a node's processes get: ours, and each launcher's."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from prefect_trainer.node import machine
from prefect_trainer.node.protocol import SPEC
from prefect_trainer.node.topology import Topology

Env = dict[str, str]
TENSORFLOW_TASKS = ("chief", "worker", "ps", "evaluator")


def variable_name(name: str) -> str:
    return name.upper().replace("-", "_")


def expand(text: str, env: Env) -> str:
    known = {"TRAINER_CHECKPOINT": "", **env}
    return re.sub(r"\$\{(TRAINER_\w+)\}", lambda match: known.get(match[1], match[0]), text)


def node_env(topology: Topology, ports: list[int], checkpoint: Path | None) -> Env:
    """What all processes of this node share. The job's own variables, already in ours, win over our defaults."""
    spec, me = topology.spec, topology.me
    cpus = spec["cpus"] or machine.cpu_count() / spec["neighbours"]
    defaults = {
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(max(1, int(cpus / topology.group["processes"]))),
    }
    if max(topology.world_size, topology.group["processes"]) > 1 and not me.service and not machine.has_accelerator():
        defaults["ACCELERATE_USE_CPU"] = "true"  # or Accelerate runs unrelated copies, which all succeed
    env = {**defaults, **os.environ}
    del env[SPEC]
    env.update(
        TRAINER_JOB_ID=spec["job"],
        TRAINER_ATTEMPT=str(spec["attempt"]),
        TRAINER_OUTPUT_DIR=spec["output"],
        TRAINER_KEEP_CHECKPOINTS=spec["keep_checkpoints"],
        TRAINER_ROLE=me.role,
        TRAINER_NODE_RANK=str(me.number),
        TRAINER_NODES=str(len(topology.nodes)),
        TRAINER_PROCESSES_PER_NODE=str(topology.group["processes"]),
        TRAINER_HEAD_HOST=topology.nodes[0].host,
        TRAINER_HEAD_PORT=str(ports[0]),
        TRAINER_PORT=str(ports[me.number]),
        PWD=spec["work"],
    )
    env.pop("TRAINER_CHECKPOINT", None)
    if checkpoint:
        env["TRAINER_CHECKPOINT"] = str(checkpoint)
    for role, addresses in _addresses(topology, ports).items():
        env[f"TRAINER_ADDRESSES_{variable_name(role)}"] = ",".join(addresses)
    for name, path in spec["inputs"].items():
        env[f"TRAINER_INPUT_{variable_name(name)}"] = path
    return {**env, **{name: expand(env[name], env) for name in spec["expand"] if name in env}}


def rank_env(topology: Topology, ports: list[int], rank: int) -> Env:
    me, launcher = topology.me, topology.spec["launcher"]
    takes_part = not me.service or (launcher == "tensorflow" and me.role in TENSORFLOW_TASKS)
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank - me.ranks.start),
        "WORLD_SIZE": str(topology.world_size),
        "LOCAL_WORLD_SIZE": str(len(me.ranks)),
        **(_LAUNCHERS[launcher](topology, ports, rank) if takes_part else {}),
    }


def torchrun_env(topology: Topology, ports: list[int]) -> Env:
    """torchrun reads each of its flags from a PET_ variable, so one inside a `command` needs none either."""
    return {
        "PET_NNODES": str(len(topology.workers)),
        "PET_NPROC_PER_NODE": str(topology.group["processes"]),
        "PET_NODE_RANK": str(topology.me.number),
        "PET_MASTER_ADDR": topology.nodes[0].host,
        "PET_MASTER_PORT": str(ports[0]),
        "PET_MAX_RESTARTS": "0",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(int(topology.spec["grace_period"]) + 1),
    }


def _addresses(topology: Topology, ports: list[int]) -> dict[str, list[str]]:
    by_role: dict[str, list[str]] = {}
    for node in topology.nodes:
        by_role.setdefault(node.role, []).append(f"{node.host}:{ports[node.number]}")
    return by_role


def _torch(topology: Topology, ports: list[int], rank: int) -> Env:
    return {
        **torchrun_env(topology, ports),
        "MASTER_ADDR": topology.nodes[0].host,
        "MASTER_PORT": str(ports[0]),
        "GROUP_RANK": str(topology.me.number),
        "GROUP_WORLD_SIZE": str(len(topology.workers)),
        "ROLE_NAME": "default",
        "ROLE_RANK": str(rank),
        "ROLE_WORLD_SIZE": str(topology.world_size),
        "TORCHELASTIC_RUN_ID": topology.spec["job"],
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }


def _tensorflow(topology: Topology, ports: list[int], rank: int) -> Env:
    def task(role: str) -> str:
        return "worker" if role == topology.nodes[0].role == "node" else role

    addresses = _addresses(topology, ports)
    cluster = {task(role): addresses[role] for role in addresses if task(role) in TENSORFLOW_TASKS}
    me = {"type": task(topology.me.role), "index": topology.me.role_rank}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": me})}


def _jax(topology: Topology, ports: list[int], rank: int) -> Env:
    return {
        "JAX_COORDINATOR_ADDRESS": f"{topology.nodes[0].host}:{ports[0]}",
        "JAX_NUM_PROCESSES": str(topology.world_size),
        "JAX_PROCESS_ID": str(rank),
    }


def _xgboost(topology: Topology, ports: list[int], rank: int) -> Env:
    return {
        "DMLC_TRACKER_URI": topology.nodes[0].host,
        "DMLC_TRACKER_PORT": str(ports[0]),
        "DMLC_NUM_WORKER": str(topology.world_size),
        # The tracker sorts these as text.
        "DMLC_TASK_ID": str(rank).zfill(len(str(topology.world_size - 1))),
    }


_LAUNCHERS: dict[str, Callable[[Topology, list[int], int], Env]] = {
    "plain": lambda *_: {},
    "torchrun": _torch,
    "torch-direct": _torch,
    "tensorflow": _tensorflow,
    "jax": _jax,
    "xgboost": _xgboost,
}
