"""Slow work that can still be stopped."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from prefect_trainer._remote.common.programs import Progress as Progress

T = TypeVar("T")
U = TypeVar("U")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Start work on a daemon thread, which does not hold up the program's exit, and return its future."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def interruptibly(work: Callable[[], T], progress: Progress) -> T:
    """Wait for work that may block. If the job is stopped meanwhile, the work is abandoned."""
    future = in_background(work)
    while not wait([future], timeout=0.2).done:
        progress.check()
    return future.result()


def in_parallel(work: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Apply `work` to each item on a pool of threads, and return the results in order.

    Nothing is still under way when this raises, so a roll-back sees all that was made.
    """
    pool = ThreadPoolExecutor(16)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
