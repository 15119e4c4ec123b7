"""The one attempt loop. `Client` hands it the plain steps, and `train` hands it tasks."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from prefect_trainer.lifecycle import attempts, finish, launch
from prefect_trainer.lifecycle.session import Context
from prefect_trainer.local.locks import locked
from prefect_trainer.spec.result import ENDED, JobResult
from prefect_trainer.storage import records


@dataclass
class Steps:
    create_network: Callable[[], object]
    launch_nodes: Callable[[], object]
    wait_for_job: Callable[[], JobResult]
    clean_up: Callable[[], object]


def plain_steps(job_id: str, context: Context) -> Steps:
    functions = (launch.create_network, launch.launch_nodes, attempts.wait_for_job, finish.clean_up)
    create_network, launch_nodes, wait_for_job, clean_up = (partial(step, job_id, context) for step in functions)
    return Steps(create_network, launch_nodes, wait_for_job, clean_up)  # type: ignore[arg-type]


def run_attempts(job_id: str, steps: Steps) -> JobResult:
    """Run the job to its end, as its one watcher. Whatever ends the loop, the job is cleaned up."""
    with locked(records.load(job_id).watcher_lock):
        return drive(job_id, steps)


def drive(job_id: str, steps: Steps) -> JobResult:
    """Run the job to its end. The caller holds the watcher's lock."""
    try:
        steps.create_network()
        while True:
            steps.launch_nodes()
            result = steps.wait_for_job()
            if result.status in ENDED and result.retry_in is None:
                break
    except BaseException:
        records.load(job_id).stop_file.touch()
        raise
    finally:
        steps.clean_up()
    return records.load(job_id).result()


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`. Python's default is to die on the spot, with no clean-up."""
    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    if ours:
        signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
