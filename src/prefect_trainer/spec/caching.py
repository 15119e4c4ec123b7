"""Makes a `Job`'s fingerprint its cache key in Prefect.

Prefect makes the key from an object's JSON or its pickle, and has no way for a type to give its own.
"""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable
from types import FrameType

from prefect_trainer.spec.errors import TrainerError


def key_if_hashed(fingerprint: Callable[[], str]) -> str | None:
    """Return the fingerprint if Prefect is hashing the job, and else None.

    A job whose fingerprint cannot be computed gets a random key, which matches no other.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not _compute.__code__:
        if frame.f_code.co_name == "hash_objects" and frame.f_globals["__name__"].startswith("prefect."):
            return _compute(fingerprint)
        frame = frame.f_back
    return None


def _compute(fingerprint: Callable[[], str]) -> str:
    try:
        return fingerprint()
    except (TrainerError, OSError):
        return uuid.uuid4().hex
