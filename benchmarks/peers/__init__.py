"""Other launchers. Each waits in a process of its own environment with its imports done, as ours are."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.bench import ENV, PROGRAMS, ROOT, Bench, WrongResult


@contextmanager
def peer(bench: Bench, name: str) -> Iterator[Callable[[int, int], tuple[float, str]]]:
    """Gives a function from nodes and processes to the seconds and output of one all-reduce job."""
    python = ROOT / ".cache" / "peers" / name / "bin" / "python"
    if not python.exists():
        raise FileNotFoundError(f"{name} is not installed: run `bash .ci/tools/peers.sh`")
    home = bench.folder / name
    home.mkdir(exist_ok=True)
    setting = json.dumps({"image": bench.torch_image, "programs": str(PROGRAMS), "env": ENV})
    with subprocess.Popen(
        [python, Path(__file__).with_name(f"with_{name}.py"), setting],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=home,
        env=os.environ | {"HOME": str(home), "DOCKER_HOST": bench.host},
    ) as process:

        def answer() -> object:
            if not (line := process.stdout.readline()):
                raise WrongResult(f"{name} ended with the error above")
            return json.loads(line)

        def run(nodes: int, processes: int) -> tuple[float, str]:
            print(nodes, processes, file=process.stdin, flush=True)
            return answer()

        answer()
        yield run
