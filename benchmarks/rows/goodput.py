from statistics import mean

from benchmarks.bench import Bench, expect, printed
from benchmarks.figures import table, verdict
from prefect_trainer import Client


def run(bench: Bench) -> None:
    seconds, interval = (8, 6) if bench.small else (300, 30)
    job = bench.job("faulty.py", "torch-distributed", 2, seconds, interval, preload=["torch"], retries=20)
    contenders = {
        "Docker": (bench.client(), job),
        "processes": (Client("process"), job.model_copy(update={"image": None})),
    }
    rows = []
    for name, (client, job) in contenders.items():
        *failed, _ = (result := client.run(job)).attempts
        expect("the ranks that failed", [each.failure.rank for each in failed], [1] * (seconds // interval))
        output = bench.output(result.id)
        (share,) = printed("goodput", output)
        restarts = zip(printed("killed", output), printed("back", output), strict=True)
        costs = f"{mean(back - killed for killed, back in restarts):.2f}", f"{mean(printed('saving', output)):.4f}"
        rows.append((name, len(failed), *costs, f"{share:.1%}", "at least 95%", verdict(share >= 0.95)))
    note = (
        f"2 nodes with `preload`, for {seconds} s from the first step. A save each second, which counts as lost time."
    )
    columns = ("on", "faults", "seconds a restart", "seconds a save", "goodput", "target", "result")
    table("Goodput", 1, columns, rows, note)
