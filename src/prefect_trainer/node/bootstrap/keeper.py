"""On the process backend, what a container gives for free: an exit status that outlasts the launcher, and no survivors.

The keeper is the agent's parent. Whichever of the two is killed, the other ends the node's processes.
"""

from __future__ import annotations

import os
import shutil
import signal
from pathlib import Path

from prefect_trainer.node.agent import machine
from prefect_trainer.node.agent.children import kill_descendants
from prefect_trainer.node.agent.runner import KEEPER_DIED
from prefect_trainer.node.spec import LINK_FD

STATUS_FILE = "TRAINER_STATUS_FILE"
KILL_NODE = signal.SIGUSR1


def fork_if_asked(folder: Path) -> None:
    """Returns in the agent; never in the keeper."""
    status_file = os.environ.pop(STATUS_FILE, None)
    if not status_file:
        return
    machine.adopt_orphans()
    agent = os.fork()
    if not agent:
        machine.signal_when_parent_dies(KEEPER_DIED)
        return
    if LINK_FD in os.environ:
        os.close(int(os.environ[LINK_FD]))
    signal.signal(signal.SIGTERM, lambda *_: machine.send_signal(agent, signal.SIGTERM))
    signal.signal(KILL_NODE, lambda *_: machine.send_signal(agent, signal.SIGKILL))
    status = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
    kill_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    Path(status_file).write_text(str(status if status >= 0 else 128 - status))
    os._exit(0)
