"""Where every node starts, once its files are in place."""

from __future__ import annotations

import fcntl
import os
import shutil
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from prefect_trainer.node.agent import machine
from prefect_trainer.node.agent.runner import Runner
from prefect_trainer.node.bootstrap import early_exit, keeper
from prefect_trainer.node.frames import FrameWriter, Stream
from prefect_trainer.node.spec import FILES, SPEC, NodeSpec
from prefect_trainer.node.spool import Spool
from prefect_trainer.node.topology import find_self, list_nodes


def main() -> None:
    files = os.environ.pop(FILES, None)
    if files:
        keeper.wait_for_word()
    folder = _private_folder()
    if files:
        keeper.fork(folder, Path(f"{files}.status"))
    machine.adopt_orphans()
    machine.give_user_a_home(folder / "home")
    output = Spool(Path(f"{files}.out")) if files else open(sys.stdout.fileno(), "wb", closefd=False)  # noqa: SIM115
    status = _run(NodeSpec.parse(os.environ[SPEC]), folder, output)
    output.close()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)


def _run(spec: NodeSpec, folder: Path, output: Stream) -> int:
    me = find_self(spec, list_nodes(spec.groups))
    if spec.store:
        from prefect_trainer.node.bootstrap import own_folder  # few jobs need its imports

        with early_exit.on_failure(spec):
            own = own_folder.set_up(spec, me)
        return Runner(own.spec, folder, FrameWriter(output), own).run()
    if spec.on_network_disk and spec.copies_log:
        from prefect_trainer.node.agent.log_copy import CopyingFrameWriter

        with closing(CopyingFrameWriter(output, spec, me.name)) as frames:
            return Runner(spec, folder, frames).run()
    return Runner(spec, folder, FrameWriter(output)).run()


def _private_folder() -> Path:
    """Where its socket is a file, the path must be short. systemd's cleaner leaves a locked folder alone."""
    folder = tempfile.mkdtemp(prefix="prefect-trainer-", dir=None if sys.platform == "linux" else "/tmp")
    with suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    return Path(folder)
