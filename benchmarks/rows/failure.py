import time

from benchmarks.bench import Bench, WrongResult, check_sum, expect, printed
from benchmarks.figures import LIMIT_HEADER, against_limit, table
from prefect_trainer import JobFailed


def fail(bench: Bench, nodes: int, **fields: object) -> tuple[str, float, float]:
    """Runs a job whose last rank raises. Gives its id, the time at which the rank raised, and that of our catch."""
    try:
        bench.client().run(bench.job("fragile.py", "torch-distributed", nodes, "raise", **fields))
    except JobFailed as error:
        caught, result = time.time(), error.result
    else:
        raise WrongResult("the job that fails has succeeded")
    expect("the cause", (result.failure.rank, result.failure.message), (nodes - 1, "ValueError: on purpose"))
    output = bench.output(result.id)
    check_sum(output, nodes)
    return result.id, printed("failed", output)[0], caught


def run(bench: Bench) -> None:
    samples = []
    for _ in range(bench.rounds(3)):
        job_id, failed, caught = fail(bench, 2)
        expect("the containers left", bench.containers(job_id), [])
        samples.append(caught - failed)
    table(
        "A rank's failure to the caller's exception, all nodes gone",
        len(samples),
        ("job", "seconds", *LIMIT_HEADER),
        [("2 nodes, `torch-distributed`", *against_limit(samples, 2, "s"))],
    )
