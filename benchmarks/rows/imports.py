import subprocess
import sys
from functools import partial

from benchmarks.bench import Bench
from benchmarks.figures import LIMIT_HEADER, against_limit, interleaved, table

STATEMENTS = ("import prefect_trainer", "from prefect_trainer import node")


def milliseconds(statement: str) -> float:
    code = f"import time; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
    return 1000 * float(subprocess.check_output([sys.executable, "-c", code]))


def run(bench: Bench) -> None:
    rounds = bench.rounds(11)
    samples = interleaved({text: partial(milliseconds, text) for text in STATEMENTS}, rounds)
    rows = [(f"`{text}`", *against_limit(samples[text], 50, "ms", 1)) for text in STATEMENTS]
    table("Imports", rounds, ("statement", "ms", *LIMIT_HEADER), rows, "In a new interpreter, after it has started.")
