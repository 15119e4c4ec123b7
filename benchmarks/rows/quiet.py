"""It counts our own CPU time and memory, not the clock, so other work on the machine does little harm."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.bench import Bench, check_ranks, expect, printed
from benchmarks.figures import LIMIT_HEADER, MIB, against_limit, in_fresh_process, table

TO_SETTLE = 5
TO_SPARE = 20


def _watch(bench: Bench, name: str, nodes: int, seconds: int) -> tuple[float, float, float]:
    """Per cent of a core and MiB of growth of this process, and per cent of a core of all supervisors."""
    client, process, quiet = bench.client(), psutil.Process(), seconds + TO_SETTLE + TO_SPARE
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(client.run, bench.job("plain.py", "plain", nodes, 0, quiet, name=name))
        job_id = None
        while not future.done() and not (job_id and len(printed("rank", bench.output(job_id))) == nodes):
            time.sleep(0.5)
            job_id = job_id or next((job.id for job in client.list() if job.name == name), None)
        if future.done():
            future.result()
        time.sleep(TO_SETTLE)
        cpu, memory = time.process_time(), process.memory_info().rss
        time.sleep(seconds)
        cpu, memory = time.process_time() - cpu, process.memory_info().rss - memory
        expect("the job's status after the watch", client.get(job_id).status, "running")
        output = bench.output(future.result().id)
    check_ranks(output, nodes)
    return 100 * cpu / seconds, memory / MIB, 100 * sum(printed("supervisor_cpu", output)) / quiet


def run(bench: Bench) -> None:
    nodes, seconds = (2, 5) if bench.small else (16, 600)
    samples = [in_fresh_process(_watch, bench, f"quiet-{n}", nodes, seconds)[0] for n in range(bench.rounds(1))]
    cpu, growth, supervisors = zip(*samples, strict=True)
    rows = [
        ("% of a core, the watching process", *against_limit(cpu, 2, "%")),
        (
            "% of a core, with all supervisors",
            *against_limit(list(map(sum, zip(cpu, supervisors, strict=True))), 2, "%"),
        ),
        ("MiB that the watching process grew by", *against_limit(growth, 1, "MiB")),
    ]
    title = f"Watching {nodes} quiet nodes for {seconds} s"
    table(title, len(samples), ("measure", "figure", *LIMIT_HEADER), rows, "`plain` nodes, through `Client.run`.")
