"""The six steps of a job, for composing your own flow, and a download. Each is safe to run twice.

Call them directly: Prefect does not tell a task started with `.submit` that its run was cancelled.
"""

from prefect_trainer.tasks.downloads import download_output
from prefect_trainer.tasks.steps import (
    clean_up,
    create_network,
    launch_nodes,
    prepare_job,
    record_artifacts,
    wait_for_job,
)

__all__ = [
    "clean_up",
    "create_network",
    "download_output",
    "launch_nodes",
    "prepare_job",
    "record_artifacts",
    "wait_for_job",
]
