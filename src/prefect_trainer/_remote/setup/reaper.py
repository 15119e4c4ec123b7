"""The reaper, which gives a node with no container an exit status that outlasts the client, and no stray processes.

The reaper is the agent's parent. Whichever of the two is killed, the other ends the node's processes.
"""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from pathlib import Path

from prefect_trainer._remote.agent.children import kill_descendants
from prefect_trainer._remote.agent.runner import REAPER_DIED
from prefect_trainer._remote.common import files, machine, shared_memory
from prefect_trainer._remote.protocol.spec import KILL_NODE, LINK_FD


def wait_until_recorded() -> None:
    """Block until our starter has recorded this process, which it signals with a byte on stdin.

    Exit if the starter dies first, since no one would know of the node.
    """
    if not os.read(0, 1):
        os._exit(1)


def fork(folder: Path, status_file: Path) -> None:
    """Fork the agent, and stay behind as its reaper. It returns in the agent, and never in the reaper."""
    machine.adopt_orphans()
    agent = os.fork()
    if not agent:
        machine.signal_when_parent_dies(REAPER_DIED)
        return
    if LINK_FD in os.environ:
        os.close(int(os.environ[LINK_FD]))
    signal.signal(signal.SIGTERM, lambda *_: machine.send_signal(agent, signal.SIGTERM))
    signal.signal(KILL_NODE, lambda *_: machine.send_signal(agent, signal.SIGKILL))
    status = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
    pids = machine.descendants(with_zombies=True)
    kill_descendants()
    shared_memory.remove(folder, pids)
    files.discard(folder)
    with suppress(OSError), status_file.open("r+") as file:  # in place, which a full disk allows
        file.write(f"{status if status >= 0 else 128 - status:3d}")
    os._exit(0)
