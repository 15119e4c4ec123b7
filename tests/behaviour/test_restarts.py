"""Restarting in place, and `preload`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from prefect_trainer import node

SHOW = """
import json, os, random, signal, sys
import numpy
own = {name: repr(globals().get(name)).partition(" at ")[0] for name in ("__name__", "__package__", "__loader__")}
own |= {"names": sorted(name for name in globals() if not name.startswith("__")), "file": os.path.basename(__file__)}
own |= {"argv": [os.path.basename(sys.argv[0]), *sys.argv[1:]], "path": sys.path[0] == os.getcwd()}
own |= {"env": sorted(os.environ), "threads": os.environ["OMP_NUM_THREADS"], "stdin": sys.stdin.read()}
own |= {"signals": [repr(signal.getsignal(number)) for number in (2, 13, 15, 17)], "leads": os.getsid(0) == os.getpid()}
own |= {"unbuffered": sys.stdout.write_through}
print(json.dumps([own, random.random(), numpy.random.rand()]))
"""


def agent():
    """Its id and the time of its start."""
    return f"{os.getppid()} {Path(f'/proc/{os.getppid()}/stat').read_text().split()[21]}"


@pytest.mark.everywhere
def test_a_retry_keeps_the_nodes_with_fresh_variables_and_nothing_of_the_old_ranks(site, monkeypatch):
    def fit():
        print(agent())
        stray, memory = Path(f"stray-{os.environ['RANK']}"), Path(f"memory-{os.environ['RANK']}")
        if os.environ["TRAINER_ATTEMPT"] != "1":
            left = [os.path.exists(path.read_text()) for path in (stray, memory)]
            return [os.environ["CHANGES"], node.latest_checkpoint().name.split("-")[1], *left]
        stray.write_text(f"/proc/{subprocess.Popen(['sleep', '600'], start_new_session=True).pid}")
        memory.write_text(f"/dev/shm/torch_{os.getpid()}_1")
        Path(memory.read_text()).touch()
        with node.checkpoint(1):
            pass
        print("ready")
        while os.environ["RANK"] == "0" or not os.path.exists("go"):
            time.sleep(0.02)
        os.kill(os.getpid(), 9)

    monkeypatch.setenv("CHANGES", "before")
    job_id, done = site.start(fit, nodes=2, retries=1, copy_env=["CHANGES"])
    site.wait_for_line(job_id, "ready", 2)
    monkeypatch.setenv("CHANGES", "after")
    site.touch(job_id, "go")
    result = done.result()
    assert (result.values, result.attempts[0].failure.signal) == ([["after", "00000001", False, False]] * 2, "SIGKILL")
    assert [site.lines(job_id, attempt=2, node=n) for n in (0, 1)] == [
        site.lines(job_id, attempt=1, node=n)[:1] for n in (0, 1)
    ]
    assert [each.details["retry_in"] for each in site.client().events(job_id) if each.verb == "retried"] == [0]


@pytest.mark.on("process")
def test_an_agent_keeps_no_files_or_threads_of_earlier_attempts(site):
    def fit():
        attempt, own = int(os.environ["TRAINER_ATTEMPT"]), Path(f"/proc/{os.getppid()}")
        with node.checkpoint(attempt):
            pass
        print(os.getppid(), *(len(os.listdir(own / folder)) for folder in ("fd", "task")))
        sys.exit(attempt < 8)

    result = site.run(fit, retries=7, retry_delay=0)
    agents, files, threads = zip(*(map(int, line.split()) for line in site.lines(result.id)), strict=True)
    assert (len(agents), len(set(agents))) == (8, 1)
    assert min(files[4:]) - min(files[:4]) < 3  # some are open for a moment; a leak of one an attempt would add 4
    assert len(set(threads)) == 1


@pytest.mark.on("process")
def test_restarts_that_make_no_progress_get_new_nodes(site):
    result = site.fail(lambda: print(agent()) or sys.exit(3), retries=2, retry_delay=0)
    first, second, third = site.lines(result.id)
    assert first == second != third


@pytest.mark.on("process")
@pytest.mark.parametrize("target", [{"script": "show.py"}, {"module": "show"}])
def test_a_forked_rank_is_what_a_cold_one_is_with_generators_of_its_own(site, target):
    def ranks(**more):
        result = site.run(files={"show.py": SHOW}, args=["a b"], processes_per_node=2, **target, **more)
        assert result.warnings == []
        return [json.loads(line) for line in site.lines(result.id)]

    cold, warm = ranks(), ranks(preload=["numpy", "numpy.random"])
    assert [each[0] for each in warm] == [each[0] for each in cold]
    assert warm[0][1] != warm[1][1] and warm[0][2] != warm[1][2]


@pytest.mark.on("process", "docker", "slurm")
@pytest.mark.slow_on("docker")
@pytest.mark.long
def test_with_torch_preloaded_every_attempt_trains_with_no_import_and_a_seed_of_its_own(site):
    def fit():
        was_loaded = "torch._dynamo" in sys.modules
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        seeds = [None] * 2
        dist.all_gather_object(seeds, torch.initial_seed())
        if os.environ["TRAINER_ATTEMPT"] == "1" and dist.get_rank():
            raise ValueError("once")
        dist.barrier()
        return [was_loaded, len(set(seeds))]

    result = site.run(fit, torch=True, processes_per_node=2, preload="torch", retries=1, retry_delay=0)
    assert (result.values, result.warnings) == ([[True, 2]] * 2, [])
    assert result.attempts[0].failure.traceback.count("File ") == 1


@pytest.mark.on("process")
@pytest.mark.parametrize(
    ("module", "fields", "why"),
    [
        (
            "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
            {},
            "starts a thread",
        ),
        ("import os; RANK = os.environ.get('RANK')", {}, "reads RANK"),
        ("import os; os.getppid() if 'RANK' in os.environ else 1 / 0", {}, "raised ZeroDivisionError"),
        ("", {"wrapper": ["env"]}, "a `wrapper`"),
    ],
)
def test_where_a_fork_is_unsafe_or_cannot_apply_ranks_start_cold_and_say_why(site, module, fields, why):
    files = {"mine.py": module, "main.py": "import sys; print('mine' in sys.modules); import mine"}
    result = site.run(script="main.py", files=files, preload=["mine"], **fields)
    assert (site.lines(result.id), [why in warning for warning in result.warnings]) == (["False"], [True])


@pytest.mark.on("process")
def test_a_variable_that_is_set_too_late_gets_a_warning_and_a_caught_exit_fails_nothing(site):
    script = (
        "import os, sys, threading\nos.environ['SPEED'] = os.environ['OTHER'] = '2'\nimport mine\n"
        "threading.Timer(0.5, print, ['late']).start()\ntry:\n    sys.exit(1)\nexcept SystemExit:\n    pass"
    )
    files = {"mine.py": "import os; print('loading', os.getenv('SPEED'))", "main.py": script}
    result = site.run(script="main.py", files=files, preload=["mine"])
    assert site.lines(result.id) == ["loading None", "late"]
    assert [warning.partition(", which")[0] for warning in result.warnings] == [
        "preload: the script sets SPEED before it imports mine"
    ]


@pytest.mark.on("process")
def test_a_node_whose_steps_are_steadily_slower_is_named(site):
    def fit():
        for step in range(40):
            node.report(step=step, step_time=2 if os.environ["RANK"] == "1" else 1)
            time.sleep(0.04)

    assert [warning.partition(":")[0] for warning in site.run(fit, nodes=3).warnings] == [
        "node-1 is steadily slower than its peers"
    ]


@pytest.mark.on("ssh", "slurm")
def test_a_machine_with_a_hardware_error_is_left_out_of_the_next_attempt(site):
    def fit():
        if os.environ["TRAINER_ATTEMPT"] == "1" and os.environ["RANK"] == "1":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    result = site.run(fit, nodes=2, retries=1, retry_delay=0)
    bad = result.attempts[0].nodes[1].host
    assert bad not in [each.host for each in result.attempts[1].nodes]
    assert [warning.partition(",")[0] for warning in result.warnings] == [f"{bad} is left out for an hour"]


@pytest.mark.on("process")
@pytest.mark.parametrize(
    ("before", "after"), [("pass", "True False"), ("gc.disable()", "False False"), ("gc.freeze()", "True True")]
)
def test_the_collector_rests_while_torch_is_imported_and_is_then_as_the_script_left_it(site, before, after):
    script = f"""
import gc, weakref
class Model: pass
model = Model()
model.itself, seen = model, weakref.ref(model)
{before}
import torch
del model
gc.collect()
print(gc.isenabled(), bool(seen()))
"""
    result = site.run(script="a.py", files={"a.py": script, "torch.py": "import gc; print(gc.isenabled())"})
    assert site.lines(result.id) == ["False", after]
