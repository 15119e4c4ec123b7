"""Runs the program `cuda`, once on a node. A check that crashes or hangs reports nothing, and fails nothing."""

from __future__ import annotations

import signal
import subprocess
import sys

from prefect_trainer._remote.agent.loop import Loop
from prefect_trainer._remote.common import machine
from prefect_trainer._remote.launchers import Env

FRAMEWORKS = ("torch", "tensorflow")
CHECK_TIMEOUT = 300


class GpuCheck:
    def __init__(self, loop: Loop, folder: str) -> None:
        self._loop, self._folder = loop, folder
        self._env: Env | None = None  # while a check is wanted
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def arm(self, framework: str, env: Env) -> None:
        """Check the launcher's framework now, or else torch once a rank imports it."""
        self._env = None if env.get("CUDA_VISIBLE_DEVICES") == "" else dict(env)
        if framework in FRAMEWORKS:
            self.start(framework, sys.executable)

    def start(self, framework: str, python: str) -> None:
        env, self._env, nowhere = self._env, None, subprocess.DEVNULL
        if env:
            argv = [python, "-m", f"{__package__}.cuda", framework]
            self._process = subprocess.Popen(argv, env=env, cwd=self._folder, stdout=nowhere, stderr=nowhere)
            self._loop.within(CHECK_TIMEOUT, self.cancel)

    def cancel(self) -> None:
        self._env = None
        if self._process:
            machine.send_signal(self._process.pid, signal.SIGKILL)

    def reaped(self, pid: int) -> None:
        if self._process and self._process.pid == pid:
            self._process.returncode, self._process = 0, None
