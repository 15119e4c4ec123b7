"""Numbers and times, short enough for people."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone

from prefect_trainer.spec.result import Attempt
from prefect_trainer.spec.units import format_duration


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def value_text(value: object, limit: int = 60) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if not 1e4 <= abs(value) < 1e12 else f"{value:.0f}"
    return shortened(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), limit)


def metrics_text(metrics: Mapping[str, object], most: int = 4) -> str:
    return ", ".join(f"{shortened(name, 30)} {value_text(value, 20)}" for name, value in list(metrics.items())[:most])


def span_text(seconds: float) -> str:
    unit = 1 if seconds < 3600 else 60 if seconds < 86_400 else 3600
    return f"{seconds:.1f}s" if 0 <= seconds < 9.95 else format_duration(round(max(seconds, 0) / unit) * unit)


def time_taken(attempts: Sequence[Attempt]) -> str:
    if not attempts:
        return ""
    end = attempts[-1].ended_at or datetime.now(timezone.utc)
    return span_text((end - attempts[0].started_at).total_seconds())


def size_text(size: float) -> str:
    return f"{size / (1 << 30):.1f} GiB" if size >= 1 << 30 else f"{size / (1 << 20):.0f} MiB"
