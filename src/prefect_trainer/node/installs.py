"""How pip is run on every backend, and which of its faults may pass."""

from __future__ import annotations

import re

PIP_INSTALL = ["-m", "pip", "install", "--no-input", "--disable-pip-version-check", "--progress-bar=off", "-r"]


def may_pass(output: str) -> bool:
    return bool(
        re.search(r"ReadTimeoutError|IncompleteRead|Connection reset|too many 5\d\d|HTTP error (429|5\d\d)", output)
    )
