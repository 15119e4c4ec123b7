"""A seeded campaign of faults against real jobs under the `train` flow: `make faults`.

Each job is a deployment's run, and takes several faults at random moments. It must still end with the weights of an
undisturbed run, with each cause named rightly and nothing left behind. It uses the tests' engines and helpers.
"""

from __future__ import annotations

import argparse
import os
import random
import shlex
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

import psutil

NODES = 2
FAULTS_PER_JOB = 10
KINDS = ("kill_rank", "kill_node", "remove_node", "kill_flow", "cancel", "restart_engine")

# A fifth of its time goes to saving, so that many faults land in a checkpoint. It ends only once `go` exists.
SCRIPT = """
import hashlib, os, time
import torch, torch.distributed as dist
from prefect_trainer import node

dist.init_process_group("gloo")
rank, weights, momentum, done = dist.get_rank(), torch.zeros(64), torch.zeros(64), 0
if folder := node.latest_checkpoint():
    weights, momentum, done = torch.load(folder / f"{rank}.pt")
print("training")
for step in range(done + 1, 501):
    batch = torch.randn(16, 64, generator=torch.Generator().manual_seed(step * 10 + rank))
    momentum = 0.9 * momentum + batch.T @ (batch @ weights - batch.sum(dim=1).sin()) / 16
    update = torch.cat([momentum, torch.tensor([float(node.should_stop())])])
    dist.all_reduce(update)
    weights -= 0.01 * update[:-1]
    pause = 0 if os.path.exists("go") else 0.02
    time.sleep(pause)
    if step % 4 == 0 or update[-1]:
        with node.checkpoint(step) as folder:
            (folder / f"{rank}.pt").write_text("torn")
            time.sleep(pause)
            torch.save((weights, momentum, step), folder / f"{rank}.pt")
    if update[-1]:
        break
while not (os.path.exists("go") or node.should_stop()):
    time.sleep(0.05)
print("weights", hashlib.sha256(repr(weights.tolist()).encode()).hexdigest())
dist.barrier()
dist.destroy_process_group()
"""


class Victim:
    """One job, and the process of its flow run."""

    def __init__(self, site: Any, runtime: str, dice: random.Random, restart: list[str], stack: ExitStack) -> None:
        from prefect.client.orchestration import get_client

        from prefect_trainer.storage import records
        from support import launchers
        from support.waiting import until

        self.site, self.dice, self.restart, self.stack, self.until = site, dice, restart, stack, until
        self.api = stack.enter_context(get_client(sync_client=True))
        job = make_job(site, runtime).model_dump(mode="json", exclude_unset=True)
        backend = launchers.saved_backend(site)
        self.run_id = launchers.deploy("train", "prefect_trainer.flows:train", job=job, backend=backend)
        self.start_flow()
        ours = str(self.run_id)
        self.id = until(lambda: [r.id for r in records.all_records() if r.origin and r.origin.root == ours], 240)[0]
        self.record = lambda: records.load(self.id)

    def start_flow(self) -> None:
        from prefect.states import Pending

        from support.launchers import running

        self.api.set_flow_run_state(self.run_id, Pending(), force=True)
        quiet = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}
        self.flow = self.stack.enter_context(running("-m", "prefect.engine", self.run_id, env=quiet))

    def wait_for_moment(self, training: bool) -> int:
        """Gives the live attempt's number."""

        def is_live() -> bool:
            record = self.record()
            return bool(record.is_running and record.is_watched())

        self.until(is_live, 240, "a live attempt")
        attempt = len(self.record().attempts)
        if training:
            self.site.wait_for_line(self.id, "training", NODES, attempt=attempt)
        time.sleep(self.dice.uniform(0, 1))
        return attempt

    def suffer(self, kind: str) -> str | None:
        """What went wrong, if anything."""
        node = self.dice.randrange(NODES)
        attempt = self.wait_for_moment(training=self.dice.random() < 0.7 or kind == "kill_rank")
        expected: dict[str, Any] | None = {"kind": "interrupted", "node": node}
        if kind == "kill_rank":
            rank_process(self.id, attempt, node).kill()
            expected = {"kind": "error", "rank": node, "signal": "SIGKILL"}
        elif kind in ("kill_node", "remove_node"):
            getattr(self.site, kind)(self.id, f"node-{node}")
        elif kind == "restart_engine":
            subprocess.run(self.restart, check=True, stderr=subprocess.DEVNULL)
            expected = {"kind": "interrupted"} if self.site.name == "docker" else None
        elif kind == "cancel":
            return self.cancel()
        else:
            self.flow.kill()
            self.flow.wait()
            self.start_flow()
            expected = None
        if expected is None:
            now = self.wait_for_moment(training=False)
            return None if now == attempt else f"{kind}: a healthy attempt was replaced"
        self.until(lambda: self.record().attempts[attempt - 1].ended_at, 240, "the attempt's end")
        failure = self.record().attempts[attempt - 1].failure
        found = failure and failure.model_dump(include=set(expected))
        return None if found == expected else f"{kind}: expected {expected}, found {failure!r}"

    def cancel(self) -> str | None:
        from prefect.states import Cancelling

        self.api.set_flow_run_state(self.run_id, Cancelling(), force=True)
        self.flow.send_signal(signal.SIGTERM)
        self.flow.wait()
        self.until(lambda: self.record().cleaned, 240, "the clean-up")
        status, left = self.record().status, self.site.leftovers(self.id)
        self.start_flow()
        return None if (status, left) == ("cancelled", []) else f"cancel: {status}, and left {left}"

    def finish(self, expected: list[str]) -> list[str]:
        attempt = self.wait_for_moment(training=True)
        self.site.touch(self.id, "go")
        self.flow.wait()
        checks = {
            "the flow run did not complete": self.api.read_flow_run(self.run_id).state.is_completed(),
            "the weights differ": self.site.lines(self.id, regex="^weights", attempt=attempt) == expected,
            "something was left": not self.site.leftovers(self.id) and not job_processes(self.id),
        }
        return [f"{self.id}: {fault}" for fault, holds in checks.items() if not holds]


def make_job(site: Any, runtime: str, **files: str) -> Any:
    budgets = {"retries": 100, "interruption_retries": 100, "retry_delay": 0, "grace_period": 8}
    files |= {"fit.py": SCRIPT}
    return site.job(script="fit.py", files=files, torch=True, runtime=runtime, nodes=NODES, **budgets)


def job_processes(job_id: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TRAINER_JOB_ID") == job_id:
                found.append(process)
    return found


def rank_process(job_id: str, attempt: int, rank: int) -> psutil.Process:
    wanted = {"RANK": str(rank), "TRAINER_ATTEMPT": str(attempt)}
    return next(p for p in job_processes(job_id) if "fit.py" in p.cmdline() and wanted.items() <= p.environ().items())


def campaign(site: Any, kinds: list[str], seed: int, restart: list[str]) -> list[str]:
    """Inject these faults in a shuffled order. Gives what went wrong."""
    dice = random.Random(seed)
    kinds = dice.sample(kinds, len(kinds))
    expected = site.lines(site.client().run(make_job(site, "torch-direct", go="")).id, regex="^weights")
    assert len(expected) == NODES
    wrong = []
    for number, first in enumerate(range(0, len(kinds), FAULTS_PER_JOB)):
        with ExitStack() as stack:
            victim = Victim(site, ("torch-direct", "torch-distributed")[number % 2], dice, restart, stack)
            wrong += [fault for kind in kinds[first : first + FAULTS_PER_JOB] if (fault := victim.suffer(kind))]
            wrong += victim.finish(expected)
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", default="docker=40,process=20,podman=20,rootless=20", help="faults for each")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--restart", default="", help="a command that restarts the engine named after it")
    options = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="faults-")
    os.environ.pop("PREFECT_API_URL", None)
    os.environ.update(PREFECT_HOME=f"{folder}/prefect", PREFECT_TRAINER_HOME=folder, PREFECT_TRAINER_TEST_RUN=folder)
    from support import servers, sites

    wrong: list[str] = []
    try:
        os.environ["PREFECT_API_URL"] = servers.shared(folder)
        os.chdir(folder)
        print(f"| engine | {' | '.join(KINDS)} | jobs | wrong |\n" + "| --- " * (len(KINDS) + 3) + "|")
        for name, count in (item.split("=") for item in options.engines.split(",")):
            usable = KINDS if options.restart and name != "process" else KINDS[:-1]
            kinds = [usable[n % len(usable)] for n in range(int(count))]
            found = campaign(sites.open_site(name), kinds, options.seed, [*shlex.split(options.restart), name])
            cells = [name, *(Counter(kinds)[kind] for kind in KINDS), -(-len(kinds) // FAULTS_PER_JOB), len(found)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            wrong += found
    finally:
        servers.stop_shared(folder)
    print(*wrong, sep="\n")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
