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
    setting = json.dumps({"image": bench.torch_image, "programs": str(PROGRAMS), "env": ENV})
    with serving(bench, name, [python, Path(__file__).with_name(f"with_{name}.py"), setting], {}) as ask:
        yield lambda nodes, processes: ask([nodes, processes])


@contextmanager
def serving(bench: Bench, name: str, argv: list, env: dict[str, str]) -> Iterator[Callable]:
    """Starts a program that answers each line of JSON with another, and gives the function that asks it."""
    home = bench.folder / name
    home.mkdir(exist_ok=True)
    env = os.environ | {"HOME": str(home), "DOCKER_HOST": bench.host} | env
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=home, env=env) as process:

        def answer() -> object:
            if not (line := process.stdout.readline()):
                raise WrongResult(f"{name} ended with the error above")
            return json.loads(line)

        def ask(question: object) -> object:
            print(json.dumps(question), file=process.stdin, flush=True)
            return answer()

        answer()
        yield ask
