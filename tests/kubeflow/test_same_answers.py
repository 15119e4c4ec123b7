"""The programs in programs/ run against Kubeflow's own SDK and against ours."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.docs import ROOT
from support.waiting import missing

REAL_PYTHON = ROOT / ".cache/peers/kubeflow/bin/python"


@pytest.fixture
def answers(tmp_path):
    """Gives the real SDK's answers and ours."""
    if not REAL_PYTHON.exists():
        missing("Kubeflow's SDK is not installed; run .ci/tools/peers.sh")

    def one(python, module, program, arguments, env):
        argv = [python, Path(__file__).parent / "programs" / program, module, *arguments]
        done = subprocess.run(argv, env=os.environ | {"HOME": str(tmp_path), **env}, capture_output=True, text=True)
        assert done.returncode == 0, f"{module}:\n{done.stdout}\n{done.stderr}"
        return dict(json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("ANSWER "))

    def both(program, *arguments, **env):
        with ThreadPoolExecutor() as pool:
            sdks = ((REAL_PYTHON, "kubeflow.trainer"), (sys.executable, "prefect_trainer.kubeflow"))
            return list(pool.map(lambda sdk: one(*sdk, program, arguments, env), sdks))

    return both


@pytest.fixture
def on_docker(site, answers, write_runtimes):
    def run(program, torch_stage):
        runtimes = write_runtimes({"small": site.image("python"), "torch-distributed": site.image(torch_stage)})
        return answers(program, runtimes, site.image("python"), DOCKER_HOST=site.api.address)

    return run


def test_each_name_has_the_same_fields_and_defaults_or_is_refused_by_name(answers):
    real, ours = answers("surface.py", "", "")
    assert ours["KubernetesBackendConfig"].pop("storage_claim") is None
    assert ours == {name: real[name] for name in ours}
    assert len(ours["TrainerClient"]) == 11
    for name in real.keys() - ours.keys():
        with pytest.raises(ImportError, match=f"{name} has no counterpart"):
            exec(f"from prefect_trainer.kubeflow import {name}")
        assert f"`{name}`" in (ROOT / "docs/migrating.md").read_text() or name.endswith("Patch")


@pytest.mark.on("docker")
@pytest.mark.slow
def test_jobs_that_succeed_fail_and_hang_give_the_same_answers(on_docker):
    real, ours = on_docker("life.py", "python")
    assert ours == real
    assert ours["logs"][0] == ["said (2, 3) one $HOME 'x' /workspace\n"]
    assert [ours[name][0] for name in ("complete", "failed", "running")] == ["Complete", "Failed", "Running"]


@pytest.mark.on("docker")
@pytest.mark.slow
def test_two_nodes_of_torch_give_the_same_answers(on_docker):
    real, ours = on_docker("all_reduce.py", "torch")
    assert ours == real
    assert ours["node-0"] == [["<rank 0 of 2: 30>"], ["<rank 1 of 2: 30>"]]
