"""Rules of the architecture that the import contracts cannot express."""

import re

from support.docs import ROOT

SOURCE = ROOT / "src/prefect_trainer"


def test_only_outputs_asks_which_kind_an_output_is():
    asks = re.compile(r"place\.store\b|\b(Folder|Object|Remote|Claim)Store\b|is_disk|startswith\(.(s3|ssh|pvc)://")
    above = ("lifecycle", "supervision", "reporting", "tasks", "flows")
    paths = [*SOURCE.glob("*.py"), *(path for package in above for path in (SOURCE / package).rglob("*.py"))]
    assert paths and [path.name for path in paths if asks.search(path.read_text())] == []


def test_every_file_that_the_architecture_names_exists():
    named = re.findall(r"`((?:\w+/)+\w+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert named and [name for name in named if not (SOURCE / name).exists() and not (ROOT / name).exists()] == []
