"""How pip is run, and what its failure means."""

from __future__ import annotations

import re

from prefect_trainer.spec.errors import SetupError

PIP_INSTALL = ["-m", "pip", "install", "--no-input", "--disable-pip-version-check", "--progress-bar=off", "-r"]


def pip_failure(lines: list[str]) -> SetupError:
    output = "\n".join(lines[-15:])
    passing = re.search(
        r"ReadTimeoutError|IncompleteRead|Connection reset|too many 5\d\d|HTTP error (429|5\d\d)", output
    )
    return SetupError(f"packages: pip failed:\n{output}", passing=bool(passing))
