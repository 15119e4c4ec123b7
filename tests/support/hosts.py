"""Plain machines as a site: TEST_SSH_HOSTS names three, and TEST_MACHINE_COMMAND acts on them as root."""

import json
import os
import random
import subprocess
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from prefect_trainer import engines, node
from prefect_trainer.engines.ssh.settings import SSHSettings
from prefect_trainer.state import records
from support import machines
from support.sites import Site
from support.waiting import missing, until

SETUP = [". /opt/torch/activate"]
SHARED = "/shared"
_MARKED = (
    'grep -lsa "TRAINER_HOST_LABEL=.*/$0" /proc/[0-9]*/environ; ls -d /home/lab/.prefect-trainer/*/jobs/$0 2>&-; :'
)


def names():
    hosts = os.environ.get("TEST_SSH_HOSTS", "").split()
    if len(hosts) != 3 or not os.environ.get("TEST_MACHINE_COMMAND"):
        missing("needs three machines in TEST_SSH_HOSTS, and TEST_MACHINE_COMMAND")
    return hosts


def as_root(host, *argv):
    return machines.command(host.removeprefix("lab-"), "run", *argv)


@cache
def shared_disk():
    """As this machine sees it."""
    return Path(as_root(names()[0], "findmnt", "--noheadings", "--output", "FSROOT", SHARED).strip())


@contextmanager
def harmed(host, how):
    """`how` is `off` or `cut`. Afterwards it lets us in again."""
    machines.command(host.removeprefix("lab-"), how)
    try:
        yield
    finally:
        machines.command(host.removeprefix("lab-"), {"off": "on", "cut": "mend"}[how])
        until(lambda: not subprocess.call(["ssh", "-oConnectTimeout=3", host, "ls /netfs >/dev/null"]), what=host)


class HostSite(Site):
    """With the hosts' shared disk, so that tests can look at a live job's files."""

    def __init__(self, name):
        self.name, self.has_images = name, name == "ssh-docker"
        self.backend = SSHSettings(hosts=names(), setup=[] if self.has_images else SETUP, output_root=f"{SHARED}/runs")

    def image(self, stage):
        return os.environ[f"TEST_{stage.upper()}_IMAGE"] if self.has_images else None

    def output(self, result):
        _, _, path = result.output.partition(f"{SHARED}/")
        return shared_disk() / path if result.output.startswith("ssh://") else Path(result.output)

    def leftovers(self, job_id, but=()):
        record = records.find(job_id)
        if record and record.backend_kind != self.backend.kind:
            return []
        script = _MARKED
        if self.has_images:
            script += "; docker ps --all --quiet --filter label=prefect-trainer.job=$0"
        return [
            line for host in names() if host not in but for line in as_root(host, "sh", "-c", script, job_id).split()
        ]

    def host_of(self, job_id, name):
        return self.engine.poll(engines.Handle(job=job_id))[name].host

    def _signal(self, job_id, name, signal, whom="$k"):
        host, attempt = self.host_of(job_id, name), self.engine.find(job_id).attempt
        if self.has_images:
            as_root(host, "docker", "kill", f"--signal={signal}", f"{job_id}-a{attempt}-{name}")
            return
        reaper = f"read k _ < /home/lab/.prefect-trainer/host-$(hostname)/jobs/{job_id}/{attempt}/{name}.owner"
        as_root(host, "sh", "-c", f"{reaper}; kill -{signal} {whom}")

    def kill_node(self, job_id, name):
        self._signal(job_id, name, "KILL", "$(pgrep -P $k)")

    def remove_node(self, job_id, name):
        self._signal(job_id, name, "KILL")

    def preempt_node(self, job_id, name):
        self._signal(job_id, name, "TERM")


def train(steps, pause=0.1, hold_at=None):
    """Sharded weights that depend on every step and every rank. The first attempt waits for a fault at `hold_at`."""
    rank, size, folder = os.environ["RANK"], int(os.environ["WORLD_SIZE"]), node.latest_checkpoint()
    shards = [json.loads((folder / f"shard-{each}").read_text()) for each in range(size)] if folder else []
    step, weights = (shards[0][0], [weight for _, weight in shards]) if shards else (0, list(range(size)))
    if {each[0] for each in shards} - {step}:
        raise ValueError(f"a torn checkpoint: {shards}")
    while step < steps and not node.should_stop():
        step, weights = step + 1, [(3 * weight + sum(weights)) % 1_000_003 for weight in weights]
        with node.checkpoint(step) as folder:
            (folder / f"shard-{rank}").write_text(json.dumps([step, weights[int(rank)]]))
        node.report(step=step)
        print("saved", step)
        time.sleep(600 if (step, os.environ["TRAINER_ATTEMPT"]) == (hold_at, "1") else pause)
    return weights


def undisturbed(steps, size):
    weights = list(range(size))
    for _ in range(steps):
        weights = [(3 * weight + sum(weights)) % 1_000_003 for weight in weights]
    return weights


def hosts_of(attempt):
    return [each.host for each in attempt.nodes]


def checkpointed(site, job_id, step):
    until(
        lambda: f"step-{step:08d}" in (site.client().get(job_id).checkpoint or ""),
        what=f"the checkpoint of step {step}",
    )


@contextmanager
def store_for_machines(bucket):
    """The variables by which the machines reach the bucket."""
    inside = Path(os.environ["TEST_MACHINE_COMMAND"]).with_name("inside")
    port = random.randrange(20000, 29000)
    argv = [inside, "machines", "socat", f"TCP-LISTEN:{port},bind=10.98.0.1,fork", f"UNIX-CONNECT:{bucket.socket}"]
    with subprocess.Popen(argv) as relay:
        try:
            yield {"AWS_ENDPOINT_URL": f"http://10.98.0.1:{port}"}
        finally:
            relay.terminate()
