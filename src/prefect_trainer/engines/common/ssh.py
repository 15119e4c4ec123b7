"""Logging in to another machine with the user's own `ssh`, and so with its configuration, agent and known hosts."""

from __future__ import annotations

import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Collection, Sequence
from http.client import HTTPException

from prefect_trainer._remote.common import secret_names
from prefect_trainer.local.debug import ignoring

Process = subprocess.Popen[bytes]

_logins = threading.Semaphore(8)  # sshd drops callers once ten are logging in


class LoginFailed(OSError):
    """A login by `ssh` has failed. The message is the last that `ssh` printed."""


def command_line(host: str, options: Sequence[str], command: str) -> list[str]:
    return ["ssh", "-T", "-oBatchMode=yes", *options, "--", host, command]


def log_in(
    argv: list[str],
    greet: Callable[[Process], bool],
    timeout: float,
    link: int = subprocess.PIPE,
    without: Collection[str] = (),
) -> Process:
    """Run `argv` until `greet` has had its answer. `link` is its input and output, and `without` names variables.

    The process ends when its input is closed, so it cannot outlive us.
    """
    env = {name: value for name, value in secret_names.without_prefects(os.environ).items() if name not in without}
    with _logins, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                argv,
                stdin=link,
                stdout=link,
                stderr=errors,
                env=env | {"SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=True,  # with no terminal a jump host cannot prompt, and clean-up outlives Ctrl-C
            )
        except OSError as error:
            raise LoginFailed(f"`ssh` cannot be run here: {error.strerror}") from None
        timer = threading.Timer(timeout, process.kill)
        timer.daemon = True
        timer.start()
        try:
            with ignoring(OSError, HTTPException):
                if greet(process):
                    return process
            with ignoring(BrokenPipeError), process:  # it has more to say, until it ends or the timer does that
                pass
        finally:
            timer.cancel()
        errors.seek(0)
        lines = errors.read().decode(errors="replace").strip().splitlines()[-3:]
    raise LoginFailed(" ".join(line.strip() for line in lines) or "the login did not end in time")
