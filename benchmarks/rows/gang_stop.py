import re
from datetime import datetime

from benchmarks.bench import Bench, expect
from benchmarks.figures import LIMIT_HEADER, against_limit, table
from benchmarks.rows.failure import fail


def _seconds(bench: Bench, nodes: int) -> float:
    job_id, failed, _ = fail(bench, nodes, keep_nodes="always")
    try:
        containers = bench.containers(job_id)
        expect("the nodes kept", len(containers), nodes)
        bench.docker("wait", *containers)
        stamps = bench.docker("inspect", "--format", "{{.State.FinishedAt}}", *containers)
    finally:
        bench.client().delete(job_id)
    ends = [
        datetime.fromisoformat(f"{whole}+00:00").timestamp() + float(fraction or 0)
        for whole, fraction in re.findall(r"([-\dT:]{19})(\.\d+)?Z", stamps)
    ]
    return max(ends) - failed


def run(bench: Bench) -> None:
    nodes = 2 if bench.small else 4
    samples = [_seconds(bench, nodes) for _ in range(bench.rounds(3))]
    table(
        "A rank's failure to the last node's exit",
        len(samples),
        ("job", "seconds", *LIMIT_HEADER),
        [(f"{nodes} nodes, `torch-distributed`", *against_limit(samples, 2, "s"))],
        "By the time of exit that Docker notes for each container.",
    )
