"""Waiting for Prefect's API to come back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import httpx
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

API_RETRY_TIMEOUT = 600
_AWAY = (408, 429, 502, 503, 504)
T = TypeVar("T")


def retrying_outages(work: Callable[[], T]) -> T:
    """Call `work`, retrying while the API is down: a job must not fail only because Prefect is being restarted."""
    return Retrying(
        retry=retry_if_exception(_is_outage), stop=stop_after_delay(API_RETRY_TIMEOUT), wait=wait_fixed(1), reraise=True
    )(work)


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _AWAY
    return isinstance(error, httpx.HTTPError)
