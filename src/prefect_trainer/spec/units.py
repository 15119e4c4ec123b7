"""Sizes, durations and counts, as people type them."""

from __future__ import annotations

import math
import re
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_SIZE_UNITS = {"t": 1 << 40, "g": 1 << 30, "m": 1 << 20, "k": 1 << 10, "": 1}
_TIME_UNITS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_TIME_WORDS = {"day": "d", "hour": "h", "hr": "h", "minute": "m", "min": "m", "second": "s", "sec": "s"}
_LONGEST = 100 * 365 * 86_400


def size_in_bytes(value: object) -> int:
    """Parse a size into bytes. Every unit is binary, as in Docker: `4g`, `4GB` and `4Gi` are one size."""
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError(f"{value!r} is not a size; write one such as 512Mi or 4Gi")
    size = int(float(match[1]) * _SIZE_UNITS[match[2] or ""])
    if size < 1 << 20:
        raise ValueError(f"{value!r} is only {size} bytes; give a unit, as in 512Mi or 4Gi")
    return size


def format_size(size: int) -> str:
    unit = next(unit for unit, factor in _SIZE_UNITS.items() if size % factor == 0)
    return f"{size // _SIZE_UNITS[unit]}{unit.upper()}{'i' if unit else ''}"


def seconds(value: object) -> float:
    text = str(value.total_seconds() if isinstance(value, timedelta) else value).strip().lower()
    text = re.sub(f"({'|'.join(_TIME_WORDS)})s?", lambda word: _TIME_WORDS[word[1]], text)
    if re.fullmatch(_NUMBER, text):
        text += "s"
    part = _NUMBER + r"\s*(ms|[dhms])\s*"
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError(f"{value!r} is not a duration; write one such as 90, 30s, 1h30m or 7d")
    total = sum(float(number) * _TIME_UNITS[unit] for number, unit in re.findall(part, text)) / 1000
    if total > _LONGEST:
        raise ValueError(f"{value!r} is more than 100 years")
    return total


def format_duration(total: float) -> str:
    rest, text = round(total * 1000), ""
    for unit, factor in _TIME_UNITS.items():
        count, rest = divmod(rest, factor)
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def _cpus(value: object) -> float:
    text = str(value).strip()
    match = re.fullmatch(_NUMBER + "(m?)", text)
    count = float(match[1]) / (1000 if match[2] else 1) if match else 0
    if not 0.01 <= count < math.inf:
        raise ValueError(f"{value!r} is not a number of CPUs; write one such as 2, 0.5 or 500m")
    return count


def _text(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float) or hasattr(value, "__fspath__"):
        return str(value)
    if isinstance(value, str) and "\0" in value:
        raise ValueError("text cannot hold a NUL character")
    return value


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


_AS_STRING = WithJsonSchema({"type": "string"})
Size = Annotated[str, BeforeValidator(lambda value: format_size(size_in_bytes(value))), _AS_STRING]
Duration = Annotated[str, BeforeValidator(lambda value: format_duration(seconds(value))), _AS_STRING]
Cpus = Annotated[float, BeforeValidator(_cpus)]
Text = Annotated[str, BeforeValidator(_text)]
Count = Annotated[int, BeforeValidator(_not_bool)]
