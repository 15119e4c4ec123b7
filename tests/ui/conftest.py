import signal
import subprocess
import sys

import pytest

from support.servers import kill_tree


@pytest.fixture(autouse=True)
def interruptible():
    """Tests that a shell has put in the background ignore Ctrl-C, and the commands that they start would too."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def background(tmp_path, monkeypatch):
    """Starts `python ARGV`, whose output is then in `.log`, and ends it with the test."""
    monkeypatch.setenv("PREFECT_RUNNER_POLL_FREQUENCY", "1")
    monkeypatch.setenv("PREFECT_WORKER_QUERY_SECONDS", "1")
    started = []

    def start(*argv, **options):
        log = tmp_path / f"background-{len(started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen([sys.executable, *argv], stdout=file, stderr=file, **options)
        process.log = log
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            kill_tree(process.pid)
        process.wait()
        print(process.log.read_text()[-4000:])
