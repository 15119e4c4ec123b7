from functools import partial

from benchmarks import by_hand
from benchmarks.bench import Bench, checked_seconds
from benchmarks.figures import compare, interleaved

OURS, FLOOR = "ours, `preload: [torch]`", "the floor: no launcher"


def run(bench: Bench) -> None:
    ranks = 2 if bench.small else 8
    job = bench.job("ddp.py", "torch-distributed", 1, processes_per_node=ranks, preload=["torch"])
    launchers = {
        OURS: partial(bench.run, job),
        FLOOR: partial(by_hand.floor, bench, bench.torch_image, "ddp.py", 1, ranks),
    }
    samples = interleaved(
        {name: partial(checked_seconds, each, ranks) for name, each in launchers.items()}, bench.rounds(3)
    )
    compare(f"Submit to cleaned up, 1 node x {ranks}", samples, [(OURS, FLOOR, 0.5)])
