"""Earlier releases, taken from git's history, for the benchmarks and tests that run one beside today's code."""

import compileall
import subprocess
from pathlib import Path

LAST_RELEASE = "02975b1"


def source_of(commit: str, folder: Path) -> Path:
    """What to put on PYTHONPATH. Raises `CalledProcessError` in a clone that lacks the commit."""
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=Path(__file__).parents[1])
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder / "src", quiet=1)  # as pip does for an installed package
    return folder / "src"
