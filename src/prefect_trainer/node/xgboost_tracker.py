"""Runs XGBoost's tracker on the head node."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress


def main() -> None:
    # Workers knock for only a few seconds. Without XGBoost's slow optional imports, the tracker is up before them.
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
    with suppress(XGBoostError):  # it only follows a worker's failure, which is the one to report
        tracker.wait_for()


if __name__ == "__main__":
    main()
