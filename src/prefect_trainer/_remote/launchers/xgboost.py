"""XGBoost, with its tracker on node 0."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress

from prefect_trainer._remote.launchers import Env, Launcher, Start
from prefect_trainer._remote.protocol.topology import World
from prefect_trainer._remote.rank import channel


class XGBoost(Launcher):
    kubeflow_policy = "xgboost"

    def rank_env(self, world: World, rank: int) -> Env:
        return {
            "DMLC_TRACKER_URI": world.head.host,
            "DMLC_TRACKER_PORT": str(world.head.port),
            "DMLC_NUM_WORKER": str(world.size),
            "DMLC_TASK_ID": str(rank).zfill(len(str(world.size - 1))),  # the tracker sorts these as text
        }

    def start(self, world: World) -> Start:
        """Run the tracker on node 0, and start the ranks once it listens.

        They try to connect for only a few seconds.
        """
        return Start("ready", helper=self.rank_env(world, 0) if world.me.number == 0 else None)


LAUNCHER = XGBoost()


def main() -> None:
    # Every rank waits for the tracker, which needs none of XGBoost's slow optional imports.
    sys.modules.update(dict.fromkeys(("sklearn", "pandas")))  # type: ignore[arg-type]
    from xgboost.core import XGBoostError
    from xgboost.tracker import RabitTracker

    tracker = RabitTracker(
        n_workers=int(os.environ["DMLC_NUM_WORKER"]),
        host_ip=socket.gethostbyname(os.environ["DMLC_TRACKER_URI"]),
        port=int(os.environ["DMLC_TRACKER_PORT"]),
        sortby="task",
    )
    tracker.start()
    channel.send("ready")
    with suppress(XGBoostError):  # it only follows a worker's failure, which is the one to report
        tracker.wait_for()


if __name__ == "__main__":
    main()
