"""A cluster with two more machines, whose plugs can be pulled, and a network disk that they share."""

import os
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

from support import cluster
from support.waiting import missing, until

LABEL = "lab/machine"
CLAIM = "network-disk"


def command(machine, *words):
    return subprocess.check_output([os.environ["TEST_MACHINE_COMMAND"], machine, *words], text=True)


def ready():
    """The names of those that can take a pod."""
    found = cluster.admin().call("GET", "/api/v1/nodes", labelSelector=LABEL)["items"]
    return [
        each["metadata"]["name"]
        for each in found
        if len(each["spec"].get("taints", ())) == 1
        and any(fact["type"] == "Ready" and fact["status"] == "True" for fact in each["status"]["conditions"])
    ]


def settings():
    """For the backend: one node a machine where that fits, with the claim on /netfs."""
    if not os.environ.get("TEST_MACHINE_COMMAND") or len(ready()) < 2:
        missing(f"needs two machines in the cluster with the label {LABEL}, and TEST_MACHINE_COMMAND", in_ci=False)
    command(ready()[0], "run", "install", "-d", "-m", "777", "/netfs/prefect-trainer-tests")
    cluster.make_claim(CLAIM, Path("/netfs/prefect-trainer-tests"), is_here=False)
    return {
        "storage_claim": CLAIM,
        "output_root": f"runs-{uuid.uuid4().hex[:12]}",
        "node_selector": {LABEL: "true"},
        "tolerations": [{"key": LABEL, "operator": "Exists"}],
        "placement": "spread",
    }


@contextmanager
def harmed(machine, how):
    """`how` is `off` or `cut`. Afterwards the machine runs pods again."""
    command(machine, how)
    try:
        yield
    finally:
        command(machine, {"off": "on", "cut": "mend"}[how])
        beat = _lease(machine)
        until(lambda: _lease(machine) != beat and machine in ready(), 300, f"{machine} to come back")


def _lease(machine):
    path = f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{machine}"
    return cluster.admin().call("GET", path)["spec"]["renewTime"]
