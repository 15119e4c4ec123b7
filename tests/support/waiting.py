import faulthandler
import os
import sys
import time

import pytest


def until(condition, timeout=120, what=None):
    """The first true value of `condition`. It is asked less often as time passes, or it would starve the jobs."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        if waited >= timeout:
            faulthandler.dump_traceback(sys.__stderr__)  # what we wait for is often another thread's work
            raise AssertionError(f"timed out waiting for {what or condition}")
        time.sleep(min(0.03 + waited / 10, 0.3))
    return value


def missing(reason, in_ci=True):
    """For something that the tests need: as a rule CI must have it, and a developer's machine need not."""
    (pytest.fail if os.environ.get("CI") and in_ci else pytest.skip)(reason)
