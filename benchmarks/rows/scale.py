import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import mean, median

import psutil

from benchmarks import by_hand
from benchmarks.bench import Bench, check_ranks, printed
from benchmarks.figures import MIB, in_fresh_process, interleaved, spread, table, verdict

NOISE_SECONDS, NOISE_MIB = 0.05, 1


def _at_once(launch, jobs: int, nodes: int) -> tuple[float, str]:
    began = time.perf_counter()
    with ThreadPoolExecutor(jobs) as pool:
        outputs = [future.result()[1] for future in [pool.submit(launch) for _ in range(jobs)]]
    seconds = time.perf_counter() - began
    for output in outputs:
        check_ranks(output, nodes)
    return seconds, "\n".join(outputs)


def _run_jobs(bench: Bench, jobs: int, nodes: int) -> tuple[float, str, float]:
    job = bench.job("plain.py", "plain", nodes, 0, 0)
    bench.client().dry_run(job)  # does the imports
    idle = psutil.Process().memory_info().rss / MIB
    return *_at_once(partial(bench.run, job), jobs, nodes), idle


def _ours(bench: Bench, jobs: int, nodes: int) -> tuple[float, float]:
    """Seconds, and MiB for each node: its supervisor, and its share of what the launching process grew by."""
    (seconds, output, idle), peak = in_fresh_process(_run_jobs, bench, jobs, nodes)
    return seconds, (peak - idle) / (jobs * nodes) + mean(printed("supervisor_mib", output))


def _floor(bench: Bench, jobs: int, nodes: int) -> float:
    return _at_once(partial(by_hand.floor, bench, bench.python_image, "plain.py", nodes, 1, 0, 0), jobs, nodes)[0]


def run(bench: Bench) -> None:
    pairs = [((1, 1), (2, 2))] if bench.small else [((1, 4), (1, 40)), ((1, 1), (20, 1))]
    rounds, rows = bench.rounds(1), []
    for pair in pairs:
        before = None
        for jobs, nodes in pair:
            contenders = {"ours": partial(_ours, bench, jobs, nodes), "floor": partial(_floor, bench, jobs, nodes)}
            samples = interleaved(contenders, rounds)
            seconds, memory = zip(*samples["ours"], strict=True)
            over, held = (median(seconds) - median(samples["floor"])) / (jobs * nodes), median(memory)
            met = (over <= max(before[0], 0) + NOISE_SECONDS, held <= before[1] + NOISE_MIB) if before else ()
            figures = (spread(seconds), spread(samples["floor"]), f"{over:.3f}", spread(memory, 1))
            rows.append((jobs, nodes, *figures, "; ".join(map(verdict, met))))
            before = over, held
    table(
        "More nodes, and more jobs at once",
        rounds,
        ("jobs", "nodes", "ours, s", "the floor, s", "s over the floor, a node", "our MiB, a node", "time; memory"),
        rows,
        "`plain` nodes, from submit to cleaned up. The target is that neither figure for a node grows: "
        f"at most {NOISE_SECONDS} s and {NOISE_MIB} MiB over the row above.",
    )
