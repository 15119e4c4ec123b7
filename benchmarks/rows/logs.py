import re
import time
from pathlib import Path
from statistics import median

from benchmarks import by_hand
from benchmarks.bench import Bench, expect, printed
from benchmarks.figures import in_fresh_process, interleaved, spread, table, verdict

NODES = 2
FLAT = 1.25  # ten times the lines may take this much more memory


def _run_job(bench: Bench, lines: int) -> tuple[float, str]:
    began = time.perf_counter()
    result = bench.client().run(bench.job("plain.py", "plain", NODES, lines, 0))
    return time.perf_counter() - began, result.output


def _numbers(output: str) -> list[int]:
    return [int(number) for number in re.findall(r"line (\d+) of a job that has a great deal to say$", output, re.M)]


def _ours(bench: Bench, lines: int) -> tuple[float, float, float, int]:
    """Seconds, MiB of the launching process and of a supervisor, and lines lost."""
    (seconds, folder), memory = in_fresh_process(_run_job, bench, lines)
    lost, supervisor = NODES * lines, 0.0
    for path in Path(folder).rglob("*.log"):
        text = path.read_text()
        numbers = _numbers(text)
        expect("whether the lines are in order, each once", numbers == sorted(set(numbers)), True)
        lost -= len(numbers)
        supervisor = max(supervisor, *printed("supervisor_mib", text[-500:]))
        path.unlink()
    return seconds, memory, supervisor, lost


def _by_hand(bench: Bench, lines: int) -> float:
    seconds, output = by_hand.floor(bench, bench.python_image, "plain.py", NODES, 1, lines, 0)
    expect("the lines by hand", output.count("a great deal to say\n"), NODES * lines)
    return seconds


def run(bench: Bench) -> None:
    lines, rounds = 10_000 if bench.small else 1_000_000, bench.rounds(2)
    _, *tenth, _ = _ours(bench, lines // 10)
    samples = interleaved({"ours": lambda: _ours(bench, lines), "by hand": lambda: _by_hand(bench, lines)}, rounds)
    seconds, *memories, lost = zip(*samples["ours"], strict=True)
    rows = [
        ("seconds, ours", spread(seconds), f"{median(seconds) / median(samples['by hand']):.2f} x by hand", "", ""),
        ("seconds, by hand: `docker run` into a file", spread(samples["by hand"]), "", "", ""),
        ("lines lost", sum(lost), "", "none", verdict(not any(lost))),
    ]
    for whose, memory, before in zip(("the launching process", "a supervisor"), memories, tenth, strict=True):
        ratio = median(memory) / before
        cells = (f"{ratio:.2f} x with a tenth of the lines", f"flat: at most {FLAT} x", verdict(ratio <= FLAT))
        rows.append((f"peak MiB of {whose}", spread(memory, 1), *cells))
    header = ("measure", "figure", "ratio", "target", "result")
    table(f"{lines:,} log lines a node", rounds, header, rows, f"{NODES} `plain` nodes, with one write for each line.")
