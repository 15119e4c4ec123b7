from functools import partial
from statistics import median

from benchmarks import by_hand
from benchmarks.bench import Bench, checked_seconds
from benchmarks.figures import interleaved, spread, table, verdict
from benchmarks.peers import peer

PROGRAM = "all_reduce.py"
HAND, FLOOR = "by hand: `docker run` and torchrun", "the floor: no launcher"
OURS, DIRECT = "ours, `torch-distributed`", "ours, `torch-direct`"
KUBEFLOW, TORCHX = "Kubeflow SDK", "TorchX `local_docker`"


def run(bench: Bench) -> None:
    def ours(runtime: str, nodes: int, processes: int) -> tuple[float, str]:
        return bench.run(bench.job(PROGRAM, runtime, nodes, processes_per_node=processes))

    with peer(bench, "kubeflow") as kubeflow, peer(bench, "torchx") as torchx:
        launchers = {
            OURS: partial(ours, "torch-distributed"),
            DIRECT: partial(ours, "torch-direct"),
            HAND: partial(by_hand.torchrun, bench, PROGRAM),
            FLOOR: partial(by_hand.floor, bench, bench.torch_image, PROGRAM),
            KUBEFLOW: kubeflow,
            TORCHX: torchx,
        }
        for processes in (2,) if bench.small else (1, 2):
            contenders = {
                name: partial(checked_seconds, partial(launch, 2, processes), 2 * processes)
                for name, launch in launchers.items()
            }
            _print(processes, interleaved(contenders, bench.rounds(3)))


def _print(processes: int, samples: dict[str, list[float]]) -> None:
    middle = {name: median(values) for name, values in samples.items()}
    targets = {
        OURS: (
            "at most 1.05 x by hand; ahead of both peers",
            middle[OURS] <= 1.05 * middle[HAND],
            middle[OURS] < min(middle[KUBEFLOW], middle[TORCHX]),
        ),
        DIRECT: (
            "at most 0.85 x by hand; at most 1.15 x the floor",
            middle[DIRECT] <= 0.85 * middle[HAND],
            middle[DIRECT] <= 1.15 * middle[FLOOR],
        ),
    }
    rows = []
    for name, values in samples.items():
        target, *met = targets.get(name, ("",))
        ratios = (f"{middle[name] / middle[base]:.2f}" for base in (HAND, FLOOR))
        rows.append((name, spread(values), *ratios, target, "; ".join(map(verdict, met))))
    table(
        f"Submit to cleaned up, 2 nodes x {processes}",
        len(samples[OURS]),
        ("launcher", "seconds", "x by hand", "x the floor", "target", "result"),
        rows,
        "One all-reduce, whose sum is checked on every rank. Each launcher's own imports are done beforehand.",
    )
