"""Runs XGBoost's tracker on the head node."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress

from prefect_trainer.node import channel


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
    channel.send("tracker")
    with suppress(XGBoostError):  # it only follows a worker's failure, which is the one to report
        tracker.wait_for()


if __name__ == "__main__":
    main()
