"""Callables travel by value, to any Python and to images with no Prefect."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from prefect_trainer import InvalidJob, JobFailed
from support.projects import other_python

PIPELINE = '''
from __future__ import annotations

import enum
import functools
import math
import os.path
import pickle
from collections import namedtuple
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from prefect import flow
from prefect_trainer import Job, node, train

from .settings import scaled

if TYPE_CHECKING:
    from nowhere import Missing

SCALE = 3
FOLDER = Path("data") / "x"
Pair = namedtuple("Pair", "left right", defaults=[7])
calls = 0


class Mode(enum.Enum):
    FAST = 1


@dataclass(frozen=True)
class Config:
    mode: Mode = Mode.FAST
    layers: list[int] = field(default_factory=lambda: [SCALE])


class Base:
    def size(self):
        return math.floor(SCALE * 1.5)


class Model(Base):
    def size(self, unused: Missing = None):
        return super().size() + len(Config().layers)


CONFIG = Config(layers=[1, 2])


def counted(function):
    @functools.wraps(function)
    def wrapper(*args):
        global calls
        calls += 1
        return function(*args)

    return wrapper


@counted
def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@functools.lru_cache
def cached():
    return """two
lines"""


def make(offset):
    def fit(lr: float = 0.5, *, name="net") -> Missing:
        node.report(lr=lr)
        copy = pickle.loads(pickle.dumps(Model()))
        found = [offset + lr, name, factorial(4), calls, copy.size(), CONFIG.layers, CONFIG.mode.name, Pair(1).right]
        return [*found, os.path.join(FOLDER, "y"), scaled(2), EXTRA()]

    return fit


def broken():
    raise KeyError(SCALE)
'''
SETTINGS = "import prefect\nFACTOR = 10\ndef scaled(n):\n    return n * FACTOR\n"
EXPECTED = [100.25, "net", 24, 4, 5, [1, 2], "FAST", 7, "data/x/y", 20]

CELLS = [
    "from dataclasses import dataclass\nfrom prefect_trainer import Client, Job\nSCALE = 2",
    "@dataclass\nclass Config:\n    lr: float = 0.5\n\ndef helper(x):\n    return x * SCALE",
    "def fit():\n    import sys\n    return [helper(Config().lr), sys.version_info[1]]",
]


@pytest.fixture(scope="session")
def old_python():
    return other_python("3.9")


@pytest.fixture
def pipeline(site, monkeypatch):
    name = f"pipelines_{os.urandom(4).hex()}"
    Path(name).mkdir()
    Path(name, "__init__.py").write_text("import prefect")
    Path(name, "settings.py").write_text(SETTINGS)
    Path(name, "main.py").write_text(PIPELINE)
    monkeypatch.syspath_prepend(os.getcwd())
    return __import__(f"{name}.main").main


def run_program(text, *arguments):
    Path("program.py").write_text(text)
    done = subprocess.run([sys.executable, "program.py", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("by_name", [False, True], ids=["cloudpickle", "source"])
@pytest.mark.on("docker", "podman", "rootless", "kubernetes")
def test_a_closure_from_a_package_that_imports_prefect_runs_in_an_image_without_it(site, pipeline, by_name):
    # A cached function pickles itself by name, which would import the package: it makes the whole travel as source.
    pipeline.EXTRA = pipeline.cached if by_name else str
    result = site.run(pipeline.make(100), kwargs={"lr": 0.25}, code=None)
    assert result.value == [*EXPECTED, "two\nlines" if by_name else ""]


@pytest.mark.on("process")
def test_a_closure_with_helpers_classes_and_constants_runs_on_an_older_python(site, pipeline, old_python):
    pipeline.EXTRA = pipeline.cached
    result = site.client(python=old_python).run(site.job(pipeline.make(100), kwargs={"lr": 0.25}, code=None, nodes=2))
    assert result.values == [[*EXPECTED, "two\nlines"]] * 2
    assert result.metrics == {"lr": 0.25}


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.on("process")
def test_a_traceback_shows_the_users_own_file_and_line(site, pipeline, old, old_python):
    with pytest.raises(JobFailed) as caught:
        site.client(python=old_python if old else None).run(site.job(pipeline.broken))
    lines = caught.value.result.failure.traceback.splitlines()
    assert lines[1:3] == [
        f'  File "{pipeline.__file__}", line {len(PIPELINE.splitlines())}, in broken',
        "    raise KeyError(SCALE)",
    ]


@pytest.mark.on("process")
def test_a_function_from_main_runs_on_both_pythons(site, old_python):
    program = "\n".join(CELLS) + (
        "\nimport json, sys\nfrom prefect_trainer.engines.process.settings import ProcessSettings\n"
        "job = Job(function=fit, runtime='plain')\n"
        "print(json.dumps([Client(ProcessSettings(python=p)).run(job).value for p in (None, sys.argv[1])]))"
    )
    assert run_program(program, old_python) == [[1.0, sys.version_info[1]], [1.0, 9]]


@pytest.mark.on("process")
def test_a_function_from_notebook_cells_runs_on_both_pythons(site, old_python):
    last = (
        "import json\nfrom prefect_trainer.engines.process.settings import ProcessSettings\n"
        "job = Job(function=fit, runtime='plain')\n"
        f"print(json.dumps([Client(ProcessSettings(python=p)).run(job).value for p in (None, {old_python!r})]))"
    )
    program = (
        "import os; os.environ['IPYTHONDIR'] = os.path.abspath('../ipython')\n"
        "from IPython.core.interactiveshell import InteractiveShell\nshell = InteractiveShell.instance()\n"
        f"for cell in {[*CELLS, last]!r}:\n    shell.run_cell(cell, store_history=True).raise_error()"
    )
    assert run_program(program) == [[1.0, sys.version_info[1]], [1.0, 9]]


@pytest.mark.on("process")
def test_a_function_with_no_source_runs_on_our_python_and_names_both_versions_on_another(site, old_python):
    namespace = {"__name__": "typed_at_a_prompt"}
    exec("def fit(): return 1", namespace)
    job = site.job(namespace["fit"])
    assert site.client().run(job).value == 1
    with pytest.raises(JobFailed) as caught:
        site.client(python=old_python).run(job)
    failure = caught.value.result.failure
    assert failure.kind == "setup"
    assert all(part in failure.message for part in ("Python 3.9", f"Python 3.{sys.version_info[1]}", "source of fit"))


@pytest.mark.on("process")
def test_a_function_that_holds_something_that_cannot_travel_is_refused(site):
    lock = threading.Lock()
    with pytest.raises(InvalidJob, match=r"cannot travel.*lock"):
        site.run(lambda: lock.locked())
    assert not site.own_jobs()


@pytest.mark.on("process")
def test_partials_callable_objects_async_functions_and_prefect_tasks_run(site, old_python):
    from functools import partial

    from prefect import task

    class Adder:
        def __init__(self, base):
            self.base = base

        def __call__(self, more=1):
            return self.base + more

    async def later():
        return 4

    @task
    def decorated():
        return 5

    client = site.client(python=old_python)
    functions = [Adder(1), partial(Adder(1), more=2), later, decorated]
    assert [client.run(site.job(function)).value for function in functions] == [2, 3, 4, 5]
