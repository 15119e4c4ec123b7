import sys
from functools import partial
from statistics import median

from benchmarks.bench import ROOT, Bench, check_ranks, check_sum
from benchmarks.figures import interleaved, spread, table
from benchmarks.peers import serving
from benchmarks.releases import LAST_RELEASE, source_of

CASES = (("docker", "torch-distributed"), ("docker", "torch-direct"), ("docker", "plain"), ("process", "plain"))


def run(bench: Bench) -> None:
    before = source_of(LAST_RELEASE, bench.folder / "source")
    with _launcher(bench, "today", ROOT / "src") as today, _launcher(bench, "release", before) as release:
        rows = []
        for backend, runtime in CASES[-1:] if bench.small else CASES:
            contenders = {
                name: partial(_seconds, bench, ask, backend, runtime)
                for name, ask in (("today", today), ("release", release))
            }
            interleaved(contenders, 1)  # a process's first job imports its engine's client
            samples = interleaved(contenders, bench.rounds(11))
            ratio = median(samples["today"]) / median(samples["release"])
            rows.append(
                (f"{backend}, `{runtime}`", spread(samples["today"]), spread(samples["release"]), f"{ratio:.2f}")
            )
    header = ("2 nodes x 1", "today, s", f"{LAST_RELEASE}, s", "ratio")
    table("Submit to cleaned up, against the last release", bench.rounds(11), header, rows)


def _launcher(bench: Bench, name: str, source):
    env = {"PYTHONPATH": str(source), "PREFECT_TRAINER_HOME": str(bench.folder / name / "home")}
    return serving(bench, name, [sys.executable, ROOT / "benchmarks/peers/with_trainer.py"], env)


def _seconds(bench: Bench, ask, backend: str, runtime: str) -> float:
    job = bench.job("plain.py", runtime, 2, 0, 0) if runtime == "plain" else bench.job("all_reduce.py", runtime, 2)
    fields = job.model_dump(mode="json", exclude_unset=True, exclude={"image"} if backend == "process" else None)
    seconds, output = ask([backend, fields])
    (check_ranks if runtime == "plain" else check_sum)(output, 2)
    return seconds
