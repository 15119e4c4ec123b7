"""Real Open MPI, with no sshd and no keys."""

import os

import pytest

from prefect_trainer import InvalidJob
from support.docs import ROOT
from support.frameworks import example
from support.waiting import missing


@pytest.fixture
def mpi(site):
    """The machines have an Open MPI of their own."""
    wheels = sorted(map(str, (ROOT / ".cache/mpi").glob("*.whl"))) or missing("run .ci/tools/mpi.sh")
    return {"runtime": "mpi", "packages": wheels[:1] if site.name in ("ssh", "slurm") else wheels}


@pytest.mark.everywhere
@pytest.mark.on("process", "docker", "kubernetes", "ssh", "slurm")
@pytest.mark.slow_on("kubernetes")
def test_an_all_reduce_runs_over_all_ranks_and_the_first_to_fail_is_the_cause(site, mpi):
    def fit():
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        total = world.allreduce(world.rank + 1)
        if (os.environ["TRAINER_ATTEMPT"], world.rank) == ("1", 3):
            raise ValueError("on purpose")
        world.barrier()
        return [total, world.rank == int(os.environ["RANK"])]

    result = site.run(fit, nodes=2, processes_per_node=2, retries=1, retry_delay=0, **mpi)
    failure = result.attempts[0].failure
    assert (result.values, failure.rank, failure.message) == ([[10, True]] * 4, 3, "ValueError: on purpose")


@pytest.mark.on("process")
def test_a_command_runs_for_each_rank_and_node_zero_may_work_on_after_the_others_have_ended(site, mpi):
    late = "\nMPI.Finalize()\nimport os, time\nif os.environ['RANK'] == '0': time.sleep(3); print(os.environ['WORD'])"
    files = {"sum.py": example("MPI")["python"] + late}
    command = ["mpirun", "--allow-run-as-root", "-np", "2", "-x", "WORD=late", "python3", "sum.py"]
    result = site.run(command=command, files=files, nodes=2, **mpi)
    assert site.lines(result.id, rank=0) == ["rank 0 of 2: the sum is 3", "late"]
    with pytest.raises(InvalidJob, match="asks for 2 ranks, but the job's nodes hold 3"):
        site.run(command=command, nodes=3, **mpi)
