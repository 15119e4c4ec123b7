"""MPI. Its runtimes are listed, and refused."""

from prefect_trainer.node.launchers import Launcher


class Mpi(Launcher):
    kubeflow_policy = "mpi"
    unsupported = "it needs MPI"


LAUNCHER = Mpi()
