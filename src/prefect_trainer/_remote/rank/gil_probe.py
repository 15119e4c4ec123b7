"""A thread that sleeps until the agent asks, and then writes the stacks. It can only if no other holds the GIL.

That is safer than a signal, under which other threads run on.
It is started when torch forms a group, which starts threads anyway.
"""

from __future__ import annotations

import _thread
import faulthandler
import os
from contextlib import suppress

from prefect_trainer._remote.rank import channel, hooks

_started: set[int] = set()


def start() -> None:
    if os.getpid() not in _started:
        _started.add(os.getpid())
        with suppress(RuntimeError):  # the limit of threads
            _thread.start_new_thread(_answer, ())  # unknown to `threading`, so no script counts or joins it


def _answer() -> None:
    with suppress(OSError), channel.connect() as agent:
        while True:
            agent.sendall(channel.line_of("probe", {"pid": os.getpid()}))
            if not agent.recv(64):
                return
            if hooks.stacks_file is not None:
                faulthandler.dump_traceback(hooks.stacks_file)
