"""On the process backend, what a container gives for free: an exit status that outlasts the launcher, and no survivors.

The keeper is the supervisor's parent. Whichever of the two is killed, the other ends the node's processes.
"""

from __future__ import annotations

import os
import shutil
import signal
from pathlib import Path

from prefect_trainer.node import machine
from prefect_trainer.node.children import kill_descendants
from prefect_trainer.node.protocol import LINK_FD

STATUS_FILE = "TRAINER_STATUS_FILE"
KEEPER_DIED = signal.SIGHUP
KILL_NODE = signal.SIGUSR1


def fork_if_asked(folder: Path) -> None:
    """Returns in the supervisor; never in the keeper."""
    status_file = os.environ.pop(STATUS_FILE, None)
    if not status_file:
        return
    machine.adopt_orphans()
    supervisor = os.fork()
    if not supervisor:
        machine.signal_when_parent_dies(KEEPER_DIED)
        return
    if LINK_FD in os.environ:
        os.close(int(os.environ[LINK_FD]))
    signal.signal(signal.SIGTERM, lambda *_: machine.send_signal(supervisor, signal.SIGTERM))
    signal.signal(KILL_NODE, lambda *_: machine.send_signal(supervisor, signal.SIGKILL))
    status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    kill_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    Path(status_file).write_text(str(status if status >= 0 else 128 - status))
    os._exit(0)
