"""Errors that are ignored can be seen."""

import logging
import re
import socket
import subprocess
import sys

import pytest

from prefect_trainer.local import debug


def test_an_ignored_error_is_logged_with_its_place_and_any_other_is_raised(caplog):
    caplog.set_level(logging.DEBUG, "prefect_trainer")
    with debug.ignoring(OSError):
        raise FileNotFoundError("no such folder")
    with pytest.raises(ValueError), debug.ignoring(OSError):
        raise ValueError("a bug")
    (message,) = caplog.messages
    assert re.fullmatch(r"Ignored at \S*test_debug_log:\d+: FileNotFoundError: no such folder", message)


@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_only_verbose_shows_the_calls_to_an_engine(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/dead.sock")
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(f"{tmp_path}/dead.sock")
    argv = [sys.executable, "-c", "from prefect_trainer.cli import main; main()", "list", "-b", "docker", *flags]
    errors = subprocess.run(argv, capture_output=True, text=True).stderr
    assert "dead.sock" in errors
    assert bool(re.search(r"docker GET \S+ took \d+ ms", errors)) == bool(flags)
