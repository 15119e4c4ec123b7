"""Processes that know their rank, and an address at which they can meet if they wish."""

from __future__ import annotations

import os

from prefect_trainer._remote.launchers import Env, Launcher
from prefect_trainer._remote.protocol.topology import World


class Plain(Launcher):
    def rank_env(self, world: World, rank: int) -> Env:
        ours = {"MASTER_ADDR": world.head.host, "MASTER_PORT": str(world.head.port)}
        return {name: value for name, value in ours.items() if name not in os.environ}


LAUNCHER = Plain()
