import os
import time

import pytest


def until(condition, timeout=120, what=None, pause=0.05):
    """The first true value of `condition`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(pause)
    return value


def missing(reason, in_ci=True):
    """For something that the tests need: as a rule CI must have it, and a developer's machine need not."""
    (pytest.fail if os.environ.get("CI") and in_ci else pytest.skip)(reason)
