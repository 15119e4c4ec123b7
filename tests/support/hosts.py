"""Plain machines as a site: TEST_SSH_HOSTS names three, and TEST_MACHINE_COMMAND acts on them as root."""

import os
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from prefect_trainer import engines
from prefect_trainer.spec.ssh import SSHSettings
from prefect_trainer.storage import records
from support import machines
from support.sites import Site
from support.waiting import missing, until

SETUP = [". /opt/torch/activate"]
SHARED = "/shared"
_MARKED = (
    'grep -lsa "TRAINER_HOST_LABEL=.*/$0/" /proc/[0-9]*/environ; ls -d /home/lab/.prefect-trainer/*/jobs/$0 2>&-; :'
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

    def host_of(self, job_id, node):
        return self.engine.poll(engines.Handle(job=job_id))[node].host

    def _signal(self, job_id, node, name, whom="$k"):
        host, attempt = self.host_of(job_id, node), self.engine.find(job_id).attempt
        if self.has_images:
            as_root(host, "docker", "kill", f"--signal={name}", f"{job_id}-a{attempt}-{node}")
            return
        keeper = f"read k _ < /home/lab/.prefect-trainer/host-$(hostname)/jobs/{job_id}/{attempt}/{node}.owner"
        as_root(host, "sh", "-c", f"{keeper}; kill -{name} {whom}")

    def kill_node(self, job_id, node):
        self._signal(job_id, node, "KILL", "$(pgrep -P $k)")

    def remove_node(self, job_id, node):
        self._signal(job_id, node, "KILL")

    def preempt_node(self, job_id, node):
        self._signal(job_id, node, "TERM")
