"""Runs XGBoost's tracker on the head node."""

import os
import socket

if __name__ == "__main__":
    from xgboost.tracker import RabitTracker

    tracker = RabitTracker(
        n_workers=int(os.environ["DMLC_NUM_WORKER"]),
        host_ip=socket.gethostbyname(os.environ["DMLC_TRACKER_URI"]),
        port=int(os.environ["DMLC_TRACKER_PORT"]),
        sortby="task",
    )
    tracker.start()
    tracker.wait_for()
