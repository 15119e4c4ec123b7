"""The flow that runs a job, and the one that removes orphans."""

from prefect_trainer.flows.pruning import prune_jobs
from prefect_trainer.flows.training import train

__all__ = ["prune_jobs", "train"]
