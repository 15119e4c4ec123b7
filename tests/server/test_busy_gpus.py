"""GPUs that are full of others' work, as a stand-in nvidia-smi reports them."""

import json
import os
import sys
import uuid

import pytest

from prefect_trainer.engines.process import reservations
from support import gpus

pytestmark = pytest.mark.on("process")

NVIDIA_SMI = """
import json, sys
what, _, fields = sys.argv[1].partition("=")
for gpu, used in json.load(open(sys.argv[0] + ".json")).items():
    known = {"uuid": gpu, "gpu_uuid": gpu, "memory.used": used, "used_memory": used, "memory.total": 81920, "pid": PID}
    if what == "--query-gpu" or used:
        print(", ".join(str(known.get(field, "[N/A]")) for field in fields.split(",")))
"""


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Sets the MiB in use on each of two GPUs, and gives their ids."""
    ids, program = [f"GPU-{uuid.uuid4()}" for _ in range(2)], tmp_path / "bin/nvidia-smi"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable} -S\nPID = {os.getpid()}{NVIDIA_SMI}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def set_use(*mebibytes):
        (tmp_path / "next").write_text(json.dumps(dict(zip(ids, mebibytes, strict=True))))
        (tmp_path / "next").replace(f"{program}.json")
        return ids

    yield set_use
    for gpu in ids:
        (reservations.FOLDER / gpu).unlink(missing_ok=True)


def visible():
    return os.environ["CUDA_VISIBLE_DEVICES"]


def test_a_gpu_that_another_process_fills_is_passed_over_or_waited_for_and_a_desktops_is_not(site, use):
    full, desktops = use(80_000, 400)
    assert site.run(visible, resources={"gpus": 1}).value == desktops
    job_id, done = site.start(visible, resources={"gpus": 2}, processes_per_node=1)
    assert f"process {os.getpid()} (" in gpus.wait_in_queue(site, job_id)
    use(0, 400)
    assert done.result().value == f"{full},{desktops}"
