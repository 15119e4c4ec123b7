"""Nodes as local processes."""

from prefect_trainer.engines.process.engine import ProcessEngine as connect

__all__ = ["connect"]
