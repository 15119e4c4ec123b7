"""Earlier releases, taken from git's history, for the tests that run one beside today's code."""

import compileall
import subprocess
from pathlib import Path

from support.docs import ROOT


def source_of(commit: str, folder: Path) -> Path:
    """What to put on PYTHONPATH. Raises `CalledProcessError` in a clone that lacks the commit."""
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder / "src", quiet=1)  # as pip does for an installed package
    return folder / "src"
