"""What a pod does before it becomes a node: it puts code, packages and inputs in place. Other engines do so outside."""

from __future__ import annotations

import json
import os
import signal
import time
import zipfile
from pathlib import Path

from prefect_trainer.node import checkpoints, machine, pod_files, pod_packages, supervisor
from prefect_trainer.node.pod_order import ORDER, SCRATCH, SHIPPED, CannotSetUp, Order
from prefect_trainer.node.protocol import SPEC, Exit, FrameWriter, NodeSpec, Outcome
from prefect_trainer.node.text import Masker


def main(archive: Path) -> None:
    spec: NodeSpec = json.loads(os.environ[SPEC])
    mask = Masker(os.environ.get(name, "") for name in spec["secrets"])
    signal.signal(signal.SIGTERM, lambda *_: _leave("stopped"))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    machine.give_user_a_home(Path(SCRATCH, "home"))
    try:
        with zipfile.ZipFile(archive) as files:
            order: Order = json.loads(files.read(ORDER))
            if not order["resume"] and checkpoints.any_by_others(Path(spec["output"]), spec["job"]):
                raise CannotSetUp(checkpoints.NEEDS_RESUME.format(output=order["output"]))
            pod_files.write_code(files, order, Path(spec["output"]))
            if order["requirements"]:
                pod_packages.install(order, mask)
            for name in order["inputs"]:
                spec["inputs"][name] = pod_files.place_input(name, files, order, Path(spec["work"]), mask)
        archive.unlink()
    except CannotSetUp as error:
        _leave("setup", mask(str(error)), error.passing)
    except OSError as error:
        advice = " A user other than root needs securityContext.fsGroup in `pod_patch`."
        _leave("setup", f"its files could not be written: {error}.{advice * isinstance(error, PermissionError)}")
    if spec["time_left"] is not None:
        # Pulling and installing count toward the deadline. A pod's volumes are made as soon as it has a machine.
        began = order["launched_at"] or os.path.getmtime(SHIPPED)
        spec["time_left"] = max(spec["time_left"] - max(time.time() - began, 0), 0.001)
    os.environ[SPEC] = json.dumps(spec)
    supervisor.main()


def _leave(outcome: Outcome, message: str = "", passing: bool = False) -> None:
    state: Exit = {
        "exit_code": 1,
        "outcome": outcome,
        "message": message,
        "passing": passing,
        "signalled": outcome == "stopped",
        "faults": [],
        "values": [],
        "metrics": {},
        "checkpoint": None,
        "stacks": "",
    }
    # A stream of its own: the signal may have come in the middle of a print.
    frames = FrameWriter(open(1, "wb", closefd=False))  # noqa: SIM115
    frames.write("exit", **state)
    frames.flush()
    os._exit(1)
