"""Stand-ins for sbatch, squeue, scancel and srun, which run a job on this machine. `install` puts them in a folder.

They show our own logic, and nothing about Slurm: tests/hosts runs the real one.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path


def install(folder):
    folder.mkdir()
    for name in ("sbatch", "squeue", "scancel", "srun"):
        (folder / name).write_text(f"#!{sys.executable} -IS\n{Path(__file__).read_text()}")
        (folder / name).chmod(0o755)


def allocations(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"), key=lambda path: int(path.stem))]


def save(folder, allocation):
    (partial := folder / f"partial-{os.getpid()}").write_text(json.dumps(allocation))
    partial.replace(folder / f"{allocation['id']}.json")


def end(folder, number, state):
    """As the controller would, for a cancel, a preemption or a time limit."""
    allocation = allocations(folder)[int(number) - 1]
    if allocation["state"] in ("PENDING", "RUNNING"):
        save(folder, allocation | {"state": state})
    if allocation["state"] == "RUNNING" and state != "COMPLETED":
        os.killpg(allocation["pid"], signal.SIGTERM)


def sbatch(folder, options, words):
    if options.get("partition") == "none":
        sys.exit("sbatch: error: invalid partition specified: none")
    if "--test-only" in words:
        return
    number, name = str(len(allocations(folder)) + 1), options["job-name"]
    (script := folder / f"{number}.sh").write_text(sys.stdin.read())
    allocation = {"id": number, "name": name, "comment": options["comment"], "state": "PENDING"}
    save(folder, allocation)
    if "begin" not in options and not os.fork():
        os.setsid()
        log = os.open(options["output"].replace("%j", number), os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        save(folder, allocation | {"state": "RUNNING", "pid": os.getpid()})
        subprocess.call(["sh", script], env=os.environ | {"SLURM_JOB_ID": number})
        end(folder, number, "COMPLETED")
    elif (folder / "lose answers").exists():
        sys.exit("sbatch: error: Socket timed out on send/recv operation")


def squeue(folder, options, words):
    for each in allocations(folder):
        if "jobs" not in options:
            reason = "BeginTime" if each["state"] == "PENDING" else "None"
            print(each["id"], each["state"], "N/A", "here", reason, "me", each["name"], each["comment"], sep="|")
        elif each["id"] == options["jobs"]:
            print(f"{each['state']:24}{'None':48}{'N/A':24}UNLIMITED")


def scancel(folder, options, words):
    for number in filter(str.isdecimal, words):
        end(folder, number, "CANCELLED")


def srun(folder, options, words):
    argv = list(itertools.dropwhile(lambda word: word.startswith("--"), words))
    os.execvpe(argv[0], argv, os.environ | {"SLURM_PROCID": "0", "SLURMD_NODENAME": "here"})


if __name__ == "__main__":
    program, *arguments = sys.argv
    given = dict(word[2:].split("=", 1) for word in arguments if word.startswith("--") and "=" in word)
    globals()[Path(program).name](Path(program).parent, given, arguments)
