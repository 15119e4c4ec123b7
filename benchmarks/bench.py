"""What every row shares: the engine, the images, and our side of each comparison."""

import compileall
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from prefect_trainer import Client, Job, engines
from prefect_trainer.engines.container.settings import ContainerSettings

ROOT = Path(__file__).parents[1]
PROGRAMS = Path(__file__).parent / "programs"
ENV = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}  # the same for every contender


class WrongResult(Exception):
    """A contender did not do the job, so its time says nothing."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise WrongResult(f"{what}: expected {wanted!r}, found {found!r}")


def printed(name: str, output: str) -> list[float]:
    """Each `name=NUMBER;` in a job's output. Ranks that share a pipe may share a line."""
    return [float(number) for number in re.findall(rf"\b{name}=([-+\d.e]+);", output)]


def docker(host: str, *words: str) -> str:
    done = subprocess.run(["docker", "--host", host, *words], capture_output=True, text=True)
    if done.returncode:
        raise WrongResult(f"docker {words[0]} exited with {done.returncode}: {done.stderr[-2000:]}")
    return done.stdout.strip()


@dataclass
class Bench:
    folder: Path
    host: str
    python_image: str
    torch_image: str
    asked_rounds: int | None
    small: bool

    @classmethod
    def open(cls, folder: Path, rounds: int | None, small: bool) -> "Bench":
        compileall.compile_dir(ROOT / "src", quiet=1)  # as pip does for an installed package
        host = engines.connect(ContainerSettings(engine="docker")).settings.host
        return cls(folder, host, _image(host, "python"), _image(host, "torch"), rounds, small)

    @property
    def backend(self) -> ContainerSettings:
        return ContainerSettings(engine="docker", host=self.host)

    def rounds(self, default: int) -> int:
        return self.asked_rounds or (1 if self.small else default)

    def docker(self, *words: str) -> str:
        return docker(self.host, *words)

    def hardware(self) -> str:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        # This also brings torch into the page cache, so that whoever goes first does not pay for that.
        code = "import torch.distributed.run; print(torch.__version__)"
        torch = self.docker("run", "--rm", "--network", "none", self.torch_image, "python3", "-c", code)
        return (
            f"Hardware: {os.cpu_count()} cores of {model[1] if model else platform.machine()}, "
            f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()} {platform.release()}, "
            f"Docker {self.docker('version', '--format', '{{.Server.Version}}')}, "
            f"Python {platform.python_version()}, torch {torch} on the CPU. "
            f"Load average at the start: {os.getloadavg()[0]:.1f}."
        )

    def client(self) -> Client:
        return Client(self.backend)

    def job(self, program: str, runtime: str, nodes: int, *args: object, **fields: object) -> Job:
        image = self.python_image if runtime == "plain" else self.torch_image
        return Job(script=PROGRAMS / program, args=args, runtime=runtime, image=image, nodes=nodes, env=ENV, **fields)

    def run(self, job: Job) -> tuple[float, str]:
        """Seconds from submit to cleaned up, and the output."""
        began = time.perf_counter()
        result = self.client().run(job)
        return time.perf_counter() - began, self.output(result.id)

    def output(self, job_id: str, **filters: object) -> str:
        return "\n".join(line.text for line in self.client().logs(job_id, **filters))

    def containers(self, job_id: str) -> list[str]:
        return self.docker("ps", "--all", "--quiet", "--filter", f"label=prefect-trainer.job={job_id}").split()


def _image(host: str, stage: str) -> str:
    if given := os.environ.get(f"TEST_{stage.upper()}_IMAGE"):
        return given
    name = f"localhost/prefect-trainer-bench:{stage}"
    docker(host, "build", "--quiet", "--target", stage, "--tag", name, str(ROOT / "tests"))
    return name


def check_sum(output: str, ranks: int) -> None:
    expect("each rank's all-reduce", printed("sum", output), [ranks * (ranks + 1) / 2] * ranks)


def check_ranks(output: str, ranks: int) -> None:
    expect("the ranks that ran", sorted(printed("rank", output)), list(range(ranks)))


def checked_seconds(launch: Callable[[], tuple[float, str]], ranks: int) -> float:
    seconds, output = launch()
    check_sum(output, ranks)
    return seconds


def use_test_support(bench: Bench) -> None:
    """For the rows that need the tests' machines."""
    sys.path.append(str(ROOT / "tests"))
    os.environ.setdefault("PREFECT_TRAINER_TEST_RUN", str(bench.folder))
