"""Processes that know their rank."""

from prefect_trainer.node.launchers import Launcher

LAUNCHER = Launcher()
