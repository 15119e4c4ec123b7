"""How much later a job starts for its cached packages, inputs or Dockerfile: `python -m benchmarks.warm_start`.

A start is the time from `Client.run` to the first line of the job's function, on Docker.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from prefect_trainer import Client, Job

TARGET = 1.0
PROGRAM = """
import os, time

def main():
    began = time.time()
    inputs = [path for name, path in os.environ.items() if name.startswith("TRAINER_INPUT_") and os.path.exists(path)]
    return began, len(inputs)
"""


def start_time(client: Client, job: Job) -> float:
    called = time.time()
    began, inputs = client.run(job).value
    if inputs != len(job.inputs):
        raise SystemExit(f"The job found {inputs} of its {len(job.inputs)} inputs.")
    return began - called


def local_s3(stack: ExitStack, folder: Path) -> dict | None:
    """A job's fields for 100 objects on the tests' S3 server, if that is installed."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import stores

    if not stores.WEED:
        print("SeaweedFS is not installed (.ci/tools/server.sh), so S3 is left out.", file=sys.stderr)
        return None
    port, s3 = stack.enter_context(stores.s3_server(folder))
    for number in range(100):
        s3.put_object(Bucket=stores.BUCKET, Key=f"data/{number}", Body=bytes(10_000))
    return {"inputs": {"data": f"s3://{stores.BUCKET}/data"}, "env": stores.s3_variables(port)}


def projects(folder: Path, image: str) -> dict[str, dict]:
    """A lock of one wheel that lies beside it, and a Dockerfile."""
    subprocess.check_call([sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder / "wheels", "six"])
    project = 'project = {name = "bench", version = "1", requires-python = ">=3.9", dependencies = ["six"]}'
    (folder / "pyproject.toml").write_text(f'{project}\ntool.uv = {{no-index = true, find-links = ["wheels"]}}\n')
    subprocess.check_call([sys.executable, "-m", "uv", "lock", "--quiet"], cwd=folder)
    (folder / "Dockerfile").write_text(f"FROM {image}\nCOPY uv.lock /\n")
    (folder / ".dockerignore").write_text("*\n!uv.lock\n")
    return {
        "a `uv.lock`": {"packages": [str(folder / "uv.lock")]},
        "a Dockerfile": {"dockerfile": str(folder / "Dockerfile"), "image": None},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default=os.environ.get("TEST_PYTHON_IMAGE", "python:3.11-slim"))
    parser.add_argument(
        "--package", default="pip", help="by default one that needs no index; a warm start is the same for any"
    )
    parser.add_argument("--model", default="hf://distilbert/distilgpt2/*.json")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trainer-bench-")))
        os.environ["PREFECT_TRAINER_HOME"] = str(folder / "home")
        packages, model = {"packages": [options.package]}, {"model": options.model}
        cases = {"nothing": {}, "packages": packages, "packages, Hugging Face input": packages | {"inputs": model}}
        cases |= projects(folder, options.image)
        if s3 := local_s3(stack, folder):
            cases["packages, Hugging Face and S3 inputs"] = packages | s3 | {"inputs": s3["inputs"] | model}
        common = {"function": "job.py:main", "files": {"job.py": PROGRAM}, "runtime": "plain", "image": options.image}
        client, jobs = Client("docker"), {name: Job(**common | fields) for name, fields in cases.items()}
        for job in jobs.values():
            start_time(client, job)
        times = {name: [] for name in jobs}
        for _ in range(options.rounds):
            for name, job in jobs.items():
                times[name].append(start_time(client, job))
    base = statistics.median(times["nothing"])
    print(f"| the job has | start (median of {options.rounds}) | range | later by | within {TARGET:g} s |")
    print("| --- | --- | --- | --- | --- |")
    for name, taken in times.items():
        median = statistics.median(taken)
        verdict = " | " if name == "nothing" else f"{median - base:.2f} s | {'yes' if median - base < TARGET else 'no'}"
        print(f"| {name} | {median:.2f} s | {min(taken):.2f} to {max(taken):.2f} s | {verdict} |")


if __name__ == "__main__":
    main()
