from statistics import median

from benchmarks import by_hand
from benchmarks.bench import Bench, expect, printed
from benchmarks.figures import interleaved, spread, table, verdict

OURS, HAND = "ours, `torch-distributed`, with `node.report`", "by hand, with `print`"


def run(bench: Bench) -> None:
    steps, rounds = 10 if bench.small else 150, bench.rounds(3)

    def ours() -> str:
        result = bench.client().run(bench.job("steps.py", "torch-distributed", 2, steps, "report"))
        expect("whether the loss was reported", "loss" in result.metrics, True)
        return bench.output(result.id)

    outputs = interleaved(
        {OURS: ours, HAND: lambda: by_hand.torchrun(bench, "steps.py", 2, 1, steps, "print")[1]}, rounds
    )
    weights = printed("weights", "".join(outputs[OURS] + outputs[HAND]))
    expect("the sum of the weights, on every rank of every run", weights, weights[:1] * 4 * rounds or None)
    rates = {name: [min(printed("rate", output)) for output in runs] for name, runs in outputs.items()}
    ratio = median(rates[OURS]) / median(rates[HAND])
    table(
        "Training steps a second, reporting at every step",
        rounds,
        ("launcher", "steps a second", "x by hand", "target", "result"),
        [
            (OURS, spread(rates[OURS], 1), f"{ratio:.3f}", "at least 0.99 x by hand", verdict(ratio >= 0.99)),
            (HAND, spread(rates[HAND], 1), "1.000", "", ""),
        ],
        f"2 nodes train a three-layer network for {steps} steps. Every run ends with the same weights.",
    )
