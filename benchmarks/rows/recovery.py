import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import Bench, check_sum, expect, printed
from benchmarks.figures import LIMIT_HEADER, against_limit, spread, table


def _measure(bench: Bench, name: str) -> tuple[float, float]:
    """Seconds to the first step: from submit, and from the kill."""
    client = bench.client()
    with ThreadPoolExecutor(1) as pool:
        submitted = time.time()
        future = pool.submit(
            client.run, bench.job("fragile.py", "torch-distributed", 2, "wait", name=name, timeout=300)
        )
        job_id = None
        while not future.done() and not (job_id and len(printed("first_step", bench.output(job_id))) == 2):
            time.sleep(0.25)
            job_id = job_id or next((job.id for job in client.list() if job.name == name), None)
        if future.done():
            future.result()
        victim = bench.containers(job_id)[0]
        killed = time.time()
        bench.docker("kill", victim)
        result = future.result()
    expect("the attempts", [each.failure and each.failure.kind for each in result.attempts], ["interrupted", None])
    first, second = (bench.output(job_id, attempt=number) for number in (1, 2))
    check_sum(second, 2)
    return max(printed("first_step", first)) - submitted, max(printed("first_step", second)) - killed


def run(bench: Bench) -> None:
    samples = [_measure(bench, f"recovery-{number}") for number in range(bench.rounds(3))]
    rows = [
        ("one launch: submit to the first step", spread(launch for launch, _ in samples), "", "", ""),
        ("the kill to the next attempt's first step", spread(again for _, again in samples), "", "", ""),
        ("the difference", *against_limit([again - launch for launch, again in samples], 1, "s")),
    ]
    note = "2 nodes, `torch-distributed`, and `docker kill` of one."
    table("A killed node to the next attempt's first step", len(samples), ("", "seconds", *LIMIT_HEADER), rows, note)
