"""A job's fingerprint, and Prefect's cache keys."""

import subprocess
import sys
import threading
from functools import partial

import pytest
from prefect import flow, task
from prefect.utilities.hashing import hash_objects

from prefect_trainer import Job, train
from support.projects import write

PROGRAM = """
import dataclasses, pathlib, sys
from prefect_trainer import Job
NAMES = {"a", "b", "c", "d"}
CONF = pathlib.Path(__file__).parent / "conf.txt"

@dataclasses.dataclass
class Config:
    rate: float = 0.1

    def size(self):
        return len(NAMES)

CONFIG = Config(float(sys.argv[1]))

def fit():
    return CONFIG.rate, CONFIG.size(), CONF.read_text(), "a" in {"a", "b"}

print(Job(function=fit, inputs={"data": "../data"}, packages=["requirements.txt"]).fingerprint())
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_TRAINER_HOME", str(tmp_path / "home"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.mark.long
def test_a_fingerprint_is_the_same_in_another_process_and_another_copy_until_something_changes():
    def fingerprint(folder, rate="0.1"):
        return subprocess.check_output([sys.executable, "launch.py", rate], cwd=f"{folder}/code")

    for folder in "ab":
        files = {"code/launch.py": PROGRAM, "code/conf.txt": "1", "code/requirements.txt": "rich", "data/rows": "1"}
        write({f"{folder}/{name}": text for name, text in files.items()})
    seen = [fingerprint("a")]
    assert fingerprint("b") == seen[0]
    seen.append(fingerprint("a", "0.2"))
    for name in ("code/conf.txt", "data/rows"):
        write({f"a/{name}": "2"})
        seen.append(fingerprint("a"))
    assert len(set(seen)) == 4


def test_a_fingerprint_covers_fields_arguments_and_captured_arrays():
    import torch

    def fingerprint(weights=(1.0,), **fields):
        tensor = torch.tensor(weights)
        return Job(function=lambda **_: tensor, code=False, **fields).fingerprint()

    others = [
        {"weights": (2.0,)},
        {"nodes": 2},
        {"kwargs": {"a": {0: 1}}},
        {"kwargs": {"a": {"0": 1}}},
        {"output": "o"},
    ]
    assert fingerprint() == fingerprint()
    assert len({fingerprint(**each) for each in [{}, *others]}) == 6


@pytest.mark.parametrize("holder", [lambda job: job, lambda job: {"jobs": [job]}, lambda job: [job, threading.Thread]])
def test_prefect_hashes_a_job_by_its_fingerprint_wherever_it_stands(holder):
    write({"train.py": "1"})
    job = Job(script="train.py")
    before = hash_objects(holder(job))
    assert hash_objects(holder(Job(script="train.py"))) == before
    write({"train.py": "2"})
    assert hash_objects(holder(job)) not in (before, None)
    assert Job(**job.model_dump(mode="json")).script == "train.py"


def test_a_job_that_has_no_fingerprint_is_never_found_in_the_cache():
    job = Job(script="missing.py")
    assert hash_objects(job) != hash_objects(job)


def test_a_cached_task_runs_each_job_once(prefect_server):
    def fit(lr):
        return lr

    launched = []

    @task(persist_result=True)
    def trial(job):
        launched.append(job)
        return train(job).value

    @flow
    def sweep():
        return [trial(Job(function=partial(fit, lr=lr), runtime="plain", code=False)) for lr in (0.1, 0.2, 0.1)]

    assert (sweep(), len(launched)) == ([0.1, 0.2, 0.1], 2)
