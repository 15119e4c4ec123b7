"""PyTorch with torchrun's variables, but no torchrun. Rank 0 hosts the store."""

from __future__ import annotations

import os

from prefect_trainer._remote.launchers import Env, Launcher
from prefect_trainer._remote.protocol.topology import World


class TorchDirect(Launcher):
    framework = "torch"
    reuses_address = True

    def rank_env(self, world: World, rank: int) -> Env:
        return {
            **torchrun_flags(world),
            "MASTER_ADDR": world.head.host,
            "MASTER_PORT": str(world.head.port),
            "GROUP_RANK": str(world.me.number),
            "GROUP_WORLD_SIZE": str(len(world.workers)),
            "ROLE_NAME": "default",
            "ROLE_RANK": str(rank),
            "ROLE_WORLD_SIZE": str(world.size),
            "TORCHELASTIC_RUN_ID": world.spec.job,
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "False",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        }


def torchrun_flags(world: World) -> Env:
    """Return torchrun's flags as the PET_ variables that it reads, so a torchrun inside a `command` needs no flags."""
    return {
        "PET_NNODES": str(len(world.workers)),
        "PET_NPROC_PER_NODE": str(world.me.group.processes),
        "PET_NODE_RANK": str(world.me.number),
        "PET_MASTER_ADDR": world.head.host,
        "PET_MASTER_PORT": str(world.head.port),
        "PET_MAX_RESTARTS": "0",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(int(world.spec.grace_period) + 1),
    }


LAUNCHER = TorchDirect()
