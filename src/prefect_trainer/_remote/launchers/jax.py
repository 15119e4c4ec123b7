"""JAX, with its coordinator in rank 0."""

from __future__ import annotations

from prefect_trainer._remote.launchers import Env, Launcher
from prefect_trainer._remote.protocol.topology import World


class Jax(Launcher):
    kubeflow_policy = "jax"
    processes_per_node = 1  # it drives all of its node's GPUs
    reuses_address = True

    def rank_env(self, world: World, rank: int) -> Env:
        return {
            "JAX_COORDINATOR_ADDRESS": world.head.address,
            "JAX_COORDINATOR_BIND_ADDRESS": world.head.address,
            "JAX_NUM_PROCESSES": str(world.size),
            "JAX_PROCESS_ID": str(rank),
        }


LAUNCHER = Jax()
