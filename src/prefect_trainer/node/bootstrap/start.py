"""Where every node starts, once its files are in place."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from prefect_trainer.node.agent import machine
from prefect_trainer.node.agent.runner import Runner
from prefect_trainer.node.bootstrap import keeper
from prefect_trainer.node.spec import SPEC, NodeSpec


def main() -> None:
    folder = Path(tempfile.mkdtemp(prefix="prefect-trainer-"))
    keeper.fork_if_asked(folder)
    machine.adopt_orphans()
    machine.give_user_a_home(folder / "home")
    status = Runner(NodeSpec.parse(os.environ[SPEC]), folder).run()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)
