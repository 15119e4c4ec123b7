"""The debug log: each call to an engine or host, and each error that is ignored. Secrets are masked."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType

from prefect_trainer._remote.common import secret_names
from prefect_trainer._remote.common.text import Masker

logger = logging.getLogger("prefect_trainer.debug")
_secrets: set[str] = set()


def add_secrets(values: Iterable[str]) -> None:
    _secrets.update(values)


def mask(text: str) -> str:
    """Hide the secrets of every job that this process has launched, and its own."""
    return str(Masker([*_secrets, *(os.environ[name] for name in secret_names.in_env(os.environ))])(text))


def log(text: str) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s", mask(text))


@contextmanager
def timed(call: str) -> Iterator[None]:
    """Log a call when it ends, with its time and any error. Leave its arguments out of `call`: they may be secret."""
    began, outcome = time.monotonic(), ""
    try:
        yield
    except Exception as error:
        outcome = f": {type(error).__name__}: {error}"
        raise
    finally:
        log(f"{call} took {(time.monotonic() - began) * 1000:.0f} ms{outcome}")


def log_ignored() -> None:
    """Log the error that is being handled, and where. Call it from an `except` block that goes on without it."""
    _, error, trace = sys.exc_info()
    if trace and logger.isEnabledFor(logging.DEBUG):
        place = f"{trace.tb_frame.f_globals['__name__']}:{trace.tb_lineno}"
        log(f"Ignored at {place}: {type(error).__name__}: {error}")


class ignoring(suppress):
    """`contextlib.suppress`, which also logs the error."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        is_ignored = super().__exit__(kind, error, trace)
        if is_ignored:
            log_ignored()
        return is_ignored
