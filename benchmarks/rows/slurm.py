"""It needs the tests' cluster; see tests/support/slurm.py."""

import json
from functools import partial

from benchmarks.bench import PROGRAMS, ROOT, Bench, checked_seconds, use_test_support
from benchmarks.figures import compare, interleaved
from benchmarks.rows.ssh import EXPORTS, ours, ssh, timed

OURS, HAND = "ours, over SSH", "sbatch and torchrun, over SSH"
LOCAL, DIRECT, SUBMITIT = "ours, on the login node", "ours with `torch-direct`, there", "submitit, there"
BATCH = """#!/bin/sh
head=$(scontrol show hostnames | head -1)
srun sh -c "torchrun --nnodes=2 --node-rank=\\$SLURM_NODEID --master-addr=$head code/all_reduce.py"
"""
# Not `sbatch --wait`, which looks ever more rarely.
BY_HAND = """id=$(sbatch --parsable --nodes=2 --output=by-hand.out batch.sh)
while [ -n "$(squeue --noheader --states=PD,CF,R --job=$id)" ]; do sleep 0.2; done; cat by-hand.out"""


def run(bench: Bench) -> None:
    use_test_support(bench)
    from support import hosts, slurm

    login, folder = slurm.login(), f"{hosts.SHARED}/bench"
    there = f"mkdir -p {folder}/code; cd {folder}; {hosts.SETUP[0]}; export {EXPORTS}"
    ssh(login, f"{there}; cat > batch.sh", BATCH)
    ssh(login, f"{there}; cat > code/all_reduce.py", (PROGRAMS / "all_reduce.py").read_text())
    ssh(login, f"{there}; cat > launch.py", (ROOT / "benchmarks/peers/on_login_node.py").read_text())
    packages = slurm.install_launcher()

    def from_login(launcher: str) -> list:
        output = ssh(login, f"{there}; PYTHONPATH={packages} python launch.py {launcher} {folder}")
        return json.loads(output.splitlines()[-1])  # submitit logs there too

    launchers = {
        OURS: partial(ours, slurm.SlurmSite("slurm").backend, 2),
        HAND: partial(timed, partial(ssh, login, f"{there}; {BY_HAND}")),
        LOCAL: partial(from_login, "torch-distributed"),
        DIRECT: partial(from_login, "torch-direct"),
        SUBMITIT: partial(from_login, "submitit"),
    }
    samples = interleaved(
        {name: partial(checked_seconds, each, 2) for name, each in launchers.items()}, bench.rounds(3)
    )
    compare(
        "Submit to result on Slurm, 2 nodes", samples, [(OURS, HAND, 1.1), (LOCAL, SUBMITIT, 1), (DIRECT, SUBMITIT, 1)]
    )
