"""Each file operation and each engine call of the watcher fails in turn, and the job ends as it would have."""

import json
import os
import subprocess
import sys

import pytest

from support.docs import ROOT

FIT = """
from prefect_trainer import node

def fit():
    print("begun")
    node.report(step=1, loss=0.5)
    if not node.latest_checkpoint():
        with node.checkpoint(1, writers=1):
            pass
        raise ValueError("once")
    return 7
"""


def survey(site, seed, share):
    job = site.job(function="fit.py:fit", files={"fit.py": FIT}, retries=1, retry_delay=0)
    arguments = [json.dumps(site.backend.public()), job.model_dump_json(exclude_unset=True), str(seed), str(share)]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    argv = [sys.executable, "-m", "support.failing", site.backend.kind, *arguments]
    found = json.loads(subprocess.check_output(argv, env=env))
    assert found["expected"] == ["succeeded", [7], ["ValueError: once"], ["begun"], []]
    assert found["wrong"] == []
    assert found["struck"] > 0.8 * share * found["operations"] > 5


@pytest.mark.on("process")
@pytest.mark.long
def test_a_seeded_share_of_the_operations_fails(site):
    survey(site, seed=1, share=0.25)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.on("process", "docker", "kubernetes")
def test_every_operation_fails(site):
    survey(site, seed=2, share=1)
