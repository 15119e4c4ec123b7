"""From the nodes' samples to what the summary shows of them. A figure that is missing counts as nothing, not as 0."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from prefect_trainer._remote.protocol.frames import Sample
from prefect_trainer.reporting.series import Series

MOST_NODES = 4  # that are drawn
BUCKETS = 60
_GIB = 1 << 30


@dataclass
class Usage:
    """A job's use of CPUs, memory and GPUs over time.

    `curves` are by title and then by node, over minutes. A point's `attempt` changes wherever there is a gap.
    """

    curves: dict[str, dict[str, Series]] = field(default_factory=dict)
    gpu_names: set[str] = field(default_factory=set)
    sampled: float = 0  # GPU-seconds
    idle: float = 0


def collect(samples: Iterable[Sample], nodes: list[str]) -> Usage:
    usage, began = Usage(), 0.0
    gaps: dict[tuple[str, str], int] = {}
    for sample in samples:
        began = began or sample.taken_at - sample.interval
        usage.gpu_names |= {gpu.name for gpu in sample.gpus if gpu.name}
        usage.sampled += sample.interval * sum(gpu.utilization is not None for gpu in sample.gpus)
        usage.idle += sample.interval * sum(gpu.is_idle for gpu in sample.gpus)
        for title, value in _figures(sample).items() if sample.node in nodes[:MOST_NODES] else ():
            gaps[title, sample.node] = gaps.get((title, sample.node), 0) + (value is None)
            if value is not None:
                series = usage.curves.setdefault(title, {}).setdefault(sample.node, Series(0, BUCKETS))
                series.add(sample.attempt + gaps[title, sample.node], (sample.taken_at - began) / 60, value)
    return usage


def gpu_sentence(gpu_seconds: float, usage: Usage) -> str:
    hours = gpu_seconds / 3600
    amount = f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}" if hours < 1 else f"{hours:.1f}"
    kinds = f" ({', '.join(sorted(usage.gpu_names)[:4])[:200]})" if usage.gpu_names else ""
    idle = f"They were idle for {usage.idle / usage.sampled:.0%} of the sampled time." if usage.sampled else ""
    return f"It held {amount} GPU-hours{kinds}. {idle or 'Their use was not sampled.'}"


def _figures(sample: Sample) -> dict[str, float | None]:
    return {
        "GPU use, %": _mean([gpu.utilization for gpu in sample.gpus], 1),
        "Memory of a GPU, GiB": _mean([gpu.memory for gpu in sample.gpus], _GIB),
        "CPUs in use": sample.cpus,
        "Memory, GiB": _mean([sample.memory], _GIB),
    }


def _mean(values: list[int | None], unit: int) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) / unit if known else None
