"""It needs the tests' cluster with two more machines; see tests/support/machines.py."""

import time

from benchmarks.bench import Bench, check_sum, expect, printed, use_test_support
from benchmarks.figures import LIMIT_HEADER, against_limit, spread, table


def _measure(bench: Bench, node_timeout: int, victim: int) -> tuple[float, float]:
    """Seconds to the first step: from submit, and from the loss of power."""
    from support import cluster, machines

    site = cluster.ClusterSite()
    client = site.client(**machines.settings())
    submitted = time.time()
    job_id = client.submit(bench.job("fragile.py", "torch-distributed", 2, "wait", node_timeout=node_timeout))
    site.wait_for_line(job_id, "first_step", 2)
    dead = site.pod(job_id, f"node-{victim}")["spec"]["nodeName"]
    lost = time.time()
    with machines.harmed(dead, "off"):
        result = client.wait(job_id, 600)
    expect("the attempts", [each.failure and each.failure.kind for each in result.attempts], ["interrupted", None])
    expect("the warnings", result.warnings, [])
    expect("nodes on the dead machine", [node.name for node in result.attempts[1].nodes if node.host == dead], [])
    first, second = ("\n".join(site.lines(job_id, attempt=number)) for number in (1, 2))
    check_sum(second, 2)
    return max(printed("first_step", first)) - submitted, max(printed("first_step", second)) - lost


def run(bench: Bench) -> None:
    use_test_support(bench)
    rows, rounds = [], bench.rounds(4)
    for node_timeout in (10,) if bench.small else (10, 60):
        samples = [_measure(bench, node_timeout, victim=number % 2) for number in range(rounds)]
        beyond = [again - launch - node_timeout for launch, again in samples]
        times = spread(launch for launch, _ in samples), spread(again for _, again in samples)
        rows.append((node_timeout, *times, *against_limit(beyond, 10, "s")))
    header = ("`node_timeout`, s", "one launch, s", "the loss to the next step, s", "beyond both, s", *LIMIT_HEADER)
    note = "Kubernetes, 2 nodes on 2 machines, `torch-distributed`, a claim on sshfs. Each node's machine in turn."
    table("A machine's loss of power to the next step on another", rounds, header, rows, note)
