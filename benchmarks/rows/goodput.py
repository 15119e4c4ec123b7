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
        (share,) = printed("goodput", bench.output(result.id))
        rows.append((name, len(failed), f"{share:.1%}", "at least 95%", verdict(share >= 0.95)))
    note = (
        f"2 nodes with `preload`, for {seconds} s from the first step. A save each second, which counts as lost time."
    )
    table("Goodput", 1, ("on", "faults", "goodput", "target", "result"), rows, note)
