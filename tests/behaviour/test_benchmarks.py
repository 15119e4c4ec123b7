"""The benchmark's rows run, and each contender does its job. Their figures are not looked at."""

import subprocess
import sys

import pytest

from benchmarks.__main__ import ROWS
from benchmarks.bench import ROOT
from support.waiting import missing


@pytest.mark.slow
@pytest.mark.on("docker")
@pytest.mark.parametrize("row", ROWS)
def test_a_row_gives_its_table(site, row):
    if row == "launch" and not (ROOT / ".cache" / "peers").exists():
        missing("the other launchers are not installed: run `make tools`")
    argv = [sys.executable, "-m", "benchmarks", "--small", "--only", row]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| --- |" in done.stdout
