"""A callable's module exists on the node, so what works when it is called by hand works there."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.projects import launch, other_python, write

PROGRAM = """
from __future__ import annotations

import dataclasses, enum, functools, inspect, logging, multiprocessing, os, pickle, random, sys, typing
from pathlib import Path

import prefect
import helpers, settings

logging.basicConfig(level=logging.INFO, format="module's own: %(message)s")
random.seed(7)
os.environ["SET_AT_THE_TOP"] = "yes"
os.environ.setdefault("THE_JOBS_OWN", "the module's")

HERE = Path(__file__).parent
CONF = HERE / "conf.txt"
TEXT_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "conf.txt")
SCALE = 1


class Mode(enum.IntEnum):
    UP = 1


@dataclasses.dataclass
class Config:
    mode: Mode = Mode.UP


class Rows:
    sizes = [1]

    def at(self, index):
        return index * SCALE * self.sizes[-1]


class OnlyNamed:
    def size(self):
        return SCALE


def in_worker(rows):
    return rows, rows.at(2)


def hinted(config: Config, rate: typing.Optional[float] = None, conf=CONF):
    return conf.read_text()


@helpers.timed
def fit(factor, mode=None):
    found = {"drawn": random.random(), "variable": os.environ["SET_AT_THE_TOP"], "kept": os.environ["THE_JOBS_OWN"]}
    found["logs"] = logging.getLogger().handlers[0].formatter._fmt
    for how in ("spawn", "forkserver"):
        with multiprocessing.get_context(how).Pool(1) as pool:
            rows, value = pool.apply(in_worker, (Rows(),))
        found[how] = [type(rows) is Rows, value * factor]
    found["pickled"] = pickle.loads(pickle.dumps(fit)) is fit
    found["source"] = [inspect.getsource(each).split("\\n")[0] for each in (Rows, hinted)]
    found["hints"] = typing.get_type_hints(hinted)["config"]().mode.name
    found["by name"] = helpers.build(f"{__name__}.OnlyNamed").size()
    found["beside"] = [(Path(__file__).parent / "conf.txt").read_text(), hinted(None), open(TEXT_PATH).read()]
    found["other module"] = settings.RATE
    found["enum"] = mode is Mode.UP
    return found


def prepare():
    global SCALE
    SCALE, settings.RATE = 5, 0.25
    Rows.sizes.append(2)
    return functools.partial(fit, 3), {"mode": Mode.UP}
"""
HELPERS = """
import functools, importlib

def timed(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def build(target):
    module, _, name = target.rpartition(".")
    return getattr(importlib.import_module(module), name)()
"""
LAUNCH = """
function, kwargs = prepare()
job_id = client.submit(Job(function=function, kwargs=kwargs, env={"THE_JOBS_OWN": "the job's"}, **fields))
open("conf.txt", "w").write("edited after the launch")
result = client.wait(job_id)
"""
EXPECTED = {
    "drawn": 0.32383276483316237,
    "variable": "yes",
    "kept": "the job's",
    "logs": "module's own: %(message)s",
    "spawn": [True, 60],
    "forkserver": [True, 60],
    "pickled": True,
    "source": ["class Rows:", "def hinted(config: Config, rate: typing.Optional[float] = None, conf=CONF):"],
    "hints": "UP",
    "by name": 5,
    "beside": ["shipped"] * 3,
    "other module": 0.25,
    "enum": True,
}


@pytest.mark.parametrize("home", ["__main__", "pipelines.main"])
@pytest.mark.on("docker", "kubernetes")
def test_a_callable_does_all_that_it_does_by_hand_in_an_image_with_no_prefect(site, home):
    check_program(site, home, None)


@pytest.mark.parametrize(("home", "python"), [("__main__", "3.9"), ("__main__", "3.14"), ("pipelines.main", "3.14")])
@pytest.mark.on("process")
def test_a_callable_does_all_that_it_does_by_hand_on_another_python(site, home, python):
    check_program(site, home, other_python(python))


def check_program(site, home, python):
    write({"helpers.py": HELPERS, "settings.py": "import prefect\nRATE = 1", "conf.txt": "shipped"})
    if home == "__main__":
        result = launch(site, PROGRAM + LAUNCH, python)
    else:
        write({"pipelines/__init__.py": "from .main import fit", "pipelines/main.py": PROGRAM})
        write({"pipelines/conf.txt": "shipped"})
        edit = LAUNCH.replace("conf.txt", "pipelines/conf.txt")
        result = launch(site, f"from pipelines.main import prepare\n{edit}", python)
    assert (result.failure, result.warnings) == (None, [])
    assert result.value == EXPECTED


@pytest.mark.on("process")
def test_effects_at_the_top_that_cannot_be_repeated_are_named(site):
    program = """
import os, registry, config
registry.fill("secret-argument")
os.environ["CUDA_VISIBLE_DEVICES"] = "3"
print("no loss")
NAMES = []
NAMES.append("travels with its value")

def fit():
    return NAMES, config.RATE

def main():
    config.RATE = 2
    return client.run(Job(function=fit, **fields))

result = main()
"""
    write({"registry.py": "def fill(word): pass", "config.py": "RATE = 1"})
    lost, changed = launch(site, program).warnings
    assert "line 3, `registry.fill(...)`; line 4, `os.environ['CUDA_VISIBLE_DEVICES'] = ...`. If" in lost
    assert "move it into the function" in lost
    assert changed.startswith("function: config.RATE was changed in this process")


@pytest.mark.on("process")
def test_a_value_that_the_callable_does_not_use_travels_only_if_the_source_shows_it(site, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2")
    program = """
import os
PASSWORD = os.environ["MY_TOKEN"]
SIZES = {"small": 1}

def upload(token=os.environ["MY_TOKEN"]):
    pass

def fit():
    import __main__ as module
    names = [name for name in ("PASSWORD", "SIZES", "upload") if hasattr(module, name)]
    return names

result = client.run(Job(function=fit, **fields))
"""
    result = launch(site, program)
    assert result.value == ["SIZES"]
    assert not [path for path in Path(result.output).rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.on("process")
def test_names_that_are_looked_up_by_text_have_their_values_at_submission(site):
    program = """
RATE = 1
class Small:
    def size(self): return RATE
def fit(name):
    return globals()[name]().size(), eval("RATE")
RATE = 4
result = client.run(Job(function=fit, kwargs={"name": "Small"}, code=False, **fields))
"""
    assert launch(site, program).value == [4, 4]


@pytest.mark.on("process")
def test_a_module_that_launches_at_its_top_never_does_so_on_a_node(site):
    module = """
import threading
from prefect_trainer import Client, Job
LOCK = threading.Lock()
def fit():
    import importlib
    return importlib.import_module(__name__).LOCK.locked()
client = Client("process")
result = client.wait(client.submit(Job(function=fit, runtime="plain")))
"""
    write({"unguarded.py": module})
    result = launch(site, "from unguarded import result")
    assert "whose top level launches a job" in result.failure.message
    assert len(site.own_jobs()) == 1


@pytest.mark.slow
@pytest.mark.on("process", "docker")
def test_torchscript_compiles_a_callables_classes(site):
    program = """
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        return x + 1
class Box:
    def __init__(self, x: int):
        self.x = x
def unbox(n: int) -> int:
    return Box(n).x
def fit():
    return [int(torch.jit.script(Net())(torch.zeros(1))), torch.jit.script(unbox)(2)]
result = client.run(Job(function=fit, **fields))
"""
    assert launch(site, program, torch=True).value == [1, 2]


@pytest.mark.on("process")
@pytest.mark.parametrize("by_name", [False, True])
def test_kwargs_arrive_as_they_were_given(site, by_name):
    import collections

    import numpy as np

    def kinds(**given):
        return {name: repr(value) for name, value in given.items()}

    write({"use.py": "def kinds(**given):\n    return {name: repr(value) for name, value in given.items()}"})
    kwargs = {
        "weights": {0: 0.1, None: [(1, 2)]},
        "path": Path("a/b"),
        "array": np.arange(2.0),
        "counts": collections.Counter("aa"),
        "nan": float("nan"),
    }
    assert site.run("use.py:kinds" if by_name else kinds, kwargs=kwargs, code=None).value == kinds(**kwargs)


@pytest.mark.on("process", "docker")
@pytest.mark.slow_on("docker")
def test_imports_resolve_as_they_do_by_hand(site):
    write(
        {
            "src/logging.py": "NAME = 'ours'",
            "src/pip.py": "raise ImportError('shadowed')",
            "src/train.py": "import logging, pip, src.logging\nprint(hasattr(logging, 'getLogger'), src.logging.NAME)",
            "queue.py": "raise ImportError('shadowed')",
            "tools/run.py": "import queue\nprint(queue.Queue.__name__)",
        }
    )
    by_hand = subprocess.check_output([sys.executable, "tools/run.py"], text=True).split()
    assert site.lines(site.run(script="tools/run.py", code=".").id) == by_hand == ["Queue"]
    Path("queue.py").unlink()
    assert site.lines(site.run(module="src.train").id) == ["True ours"]


@pytest.mark.on("process", "docker")
def test_import_roots_that_the_launcher_added_are_there(site):
    write(
        {
            "libs/inner.py": "N = 1",
            "../common/outer/__init__.py": "from sibling import N",
            "../common/sibling.py": "N = 2",
        }
    )
    write({"../common/unused.py": ""})
    program = """
import sys
sys.path.insert(0, "libs")
sys.path.append("../common")
def fit():
    import inner, outer
    return inner.N, outer.N
result = client.run(Job(function=fit, **fields))
"""
    result = launch(site, program)
    assert (result.value, result.warnings) == ([1, 2], [])
    assert not list(Path(result.output).rglob("unused.py"))


@pytest.mark.on("process")
def test_the_shipped_package_wins_over_the_live_one_and_over_an_installed_copy(site, monkeypatch):
    show = "import single, toy\nprint(__import__('json').dumps([single.__file__, toy.__file__]))"
    write({"src/toy/__init__.py": "", "lib/single.py": "", "run.py": show, "../site-packages/toy/__init__.py": ""})
    monkeypatch.setenv("PYTHONPATH", f"{Path('lib').absolute()}:{Path('../site-packages').resolve()}")
    result = site.run(script="run.py")
    work = f"{result.output}/work"
    assert json.loads(site.lines(result.id)[0]) == [f"{work}/lib/single.py", f"{work}/src/toy/__init__.py"]
