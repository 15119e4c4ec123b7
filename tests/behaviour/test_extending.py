"""An engine and a launcher are added as docs/architecture.md shows, with no change to any other."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from prefect_trainer import InvalidJob
from prefect_trainer.engines import Engine, ProcessEngine
from support.docs import ROOT, blocks

USE_THE_ENGINE = """
import json
from prefect_trainer import Client, train
client = Client("niced")
result = client.wait(client.submit({"command": ["nice"], "runtime": "plain", "nodes": 2}))
tabs = train.parameters.properties["backend"]["anyOf"]
print(json.dumps([result.status, [line.text for line in client.logs(result.id)], str(tabs)]))
"""
USE_THE_LAUNCHER = """
from prefect_trainer import Client
from prefect_trainer.blocks import RuntimeCatalog
client = Client("process", RuntimeCatalog(runtimes=[{"name": "ring", "launcher": "ring"}]))
result = client.run({"runtime": "ring", "nodes": 2, "command": ["sh", "-c", "echo $TRAINER_PORT $RING_NEXT"]})
print(*(line.text for line in client.logs(result.id)))
"""


def python(path, *argv):
    return subprocess.check_output([sys.executable, *argv], env=os.environ | {"PYTHONPATH": str(path)}, text=True)


@pytest.mark.on("process")
@pytest.mark.long
def test_another_package_adds_an_engine_through_its_entry_point(site, tmp_path):
    (tmp_path / "niced.py").write_text(blocks("architecture.md", "python")[0])
    (info := tmp_path / "niced-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: niced\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[prefect_trainer.engines]\nniced = niced:ENGINE\nbroken = absent:ENGINE\n")
    status, lines, tabs = json.loads(python(tmp_path, "-c", USE_THE_ENGINE))
    assert (status, lines) == ("succeeded", [str(min(os.nice(0) + 10, 19))] * 2)
    assert "NicedBackend" in tabs
    # Without the package its job can still be read.
    assert [job.status for job in site.own_jobs()] == ["succeeded"]


@pytest.mark.on("process")
@pytest.mark.long
def test_a_module_in_launchers_is_a_launcher(site, tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    (tmp_path / "src/prefect_trainer/_remote/launchers/ring.py").write_text(blocks("architecture.md", "python")[1])
    one, after_one, other, after_other = python(tmp_path / "src", "-c", USE_THE_LAUNCHER).split()
    assert (after_one, after_other) == (f"127.0.0.1:{other}", f"127.0.0.1:{one}")


@pytest.mark.on("process")
@pytest.mark.parametrize("field", [{"resources": {"gpus": 1}}, {"packages": ["six"]}, {"inputs": {"data": "hf://a/b"}}])
def test_an_engine_with_no_check_of_its_own_refuses_what_it_would_ignore(site, monkeypatch, field):
    monkeypatch.setattr(ProcessEngine, "check", Engine.check)
    with pytest.raises(InvalidJob, match=f"{next(iter(field))}: not supported by the process engine"):
        site.client().submit({"command": ["true"], **field})
    assert site.client().run({"command": ["true"], "runtime": "plain"}).status == "succeeded"
