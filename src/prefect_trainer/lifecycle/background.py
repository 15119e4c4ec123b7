"""Starting a job's watcher as a process that outlives ours. `watcher.py` is that process."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading

from pydantic import SecretStr

from prefect_trainer.engines import registry
from prefect_trainer.lifecycle.session import Context, Watcher
from prefect_trainer.local.locks import locked_for_a_child
from prefect_trainer.node.bootstrap.programs import python_argv
from prefect_trainer.storage.records import Record

_FINISHING = "PREFECT_TRAINER_FINISHING"


def detach(record: Record, context: Context, *, adopted: bool = True) -> None:
    """Let a background process drive the job, unless it has a watcher already.

    The lock is taken here and inherited, so that the job is never seen unwatched. Secrets go by a pipe.
    """
    with locked_for_a_child(record.watcher_lock) as lock:
        if lock is None:
            return
        hidden = registry.settings_of(record, context.backend).hidden()
        order = {"backend": hidden, "secrets": context.secrets(record.plan.job.secrets), "adopted": adopted}
        _spawn(record, "drive", json.dumps(order, default=SecretStr.get_secret_value), (lock,), Watcher())


def hand_over(record: Record, context: Context) -> None:
    """Let a background process finish the clean-up, once we have let go of the job."""
    if os.environ.get(_FINISHING) != record.id:  # or one that cannot finish would hand over for ever
        _spawn(record, "finish", "", (), context.finisher())


def _spawn(record: Record, what: str, order: str, inherited: tuple[int, ...], program: Watcher) -> None:
    try:
        output = (record.control / "watcher.txt").open("a")
    except OSError:  # a stop needs no free space
        output = open(os.devnull, "a")  # noqa: SIM115
    with output:
        process = subprocess.Popen(
            [*python_argv(sys.executable, f"from {program.module} import main; main(*sys.argv[1:])"), what, record.id],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=inherited,
            env=os.environ | program.env | {_FINISHING: record.id} if what == "finish" else None,
            start_new_session=True,
        )
    assert process.stdin
    with process.stdin:
        process.stdin.write(order.encode())
    threading.Thread(target=process.wait, daemon=True).start()
