"""Roles, services, and runtimes of the user's own."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from prefect_trainer import Job, node
from prefect_trainer.spec.runtime import CatalogSettings, Runtime
from support import docs
from support.frameworks import example
from support.sites import CONTAINERS


def tally():
    """A service: it answers each caller with how many have called."""
    signal.signal(signal.SIGTERM, lambda *_: (print("told to stop"), sys.exit(0)))
    server = socket.socket()  # with no SO_REUSEADDR, as simple servers are written
    server.bind(("", int(os.environ["TRAINER_PORT"])))
    server.listen()
    for count in range(1, 100):
        with server.accept()[0] as caller:
            caller.sendall(str(count).encode())


def call_tally(host=None):
    address, port = os.environ["TRAINER_ADDRESSES_THE_TALLY"].split(":")
    while True:
        try:
            count = int(socket.create_connection((host or address, int(port))).recv(10))
        except OSError:
            time.sleep(0.05)
        else:
            names = ("TRAINER_ROLE", "TRAINER_ROLE_RANK", "RANK", "WORLD_SIZE", "COLOUR")
            return {"count": count, "who": " ".join(os.environ.get(name, "-") for name in names)}


def show(names):
    """Each rank leaves its variables in the output, and waits for all, so that no service is stopped too soon."""
    seen = {name: os.environ.get(name) for name in names}
    print("seen", json.dumps([f"{os.environ['TRAINER_ROLE']}-{os.environ['TRAINER_ROLE_RANK']}", seen]))
    (node.output_dir() / f"seen-{os.environ['RANK']}").touch()
    while len(list(node.output_dir().glob("seen-*"))) < int(os.environ["TRAINER_NODES"]):
        time.sleep(0.05)


def shown(site, result):
    return dict(json.loads(line[5:]) for line in site.lines(result.id) if line.startswith("seen "))


def wait_for_ever():
    while True:
        time.sleep(1)


@pytest.mark.everywhere
@pytest.mark.slow_on("kubernetes")
def test_roles_find_a_service_which_is_stopped_when_they_finish(site):
    roles = {
        "the-tally": {"function": tally, "service": True},
        "lead": {"env": {"COLOUR": "red"}},
        "workers": {"nodes": 2, "processes_per_node": 2},
    }
    result = site.run(call_tally, roles=roles, env={"COLOUR": "blue"})
    values = result.values[:5]
    assert [value["who"] for value in values] == [
        "lead 0 0 5 red",
        "workers 0 1 5 blue",
        "workers 0 2 5 blue",
        "workers 1 3 5 blue",
        "workers 1 4 5 blue",
    ]
    assert sorted(value["count"] for value in values) == [1, 2, 3, 4, 5]
    assert "told to stop" in site.lines(result.id)


@pytest.mark.on(*CONTAINERS)
def test_a_role_has_its_own_image_limits_and_host_name(site):
    limit = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null"
    roles = {
        "caller": {"function": call_tally, "kwargs": {"host": "the-tally-0"}},
        "probe": {
            "command": ["sh", "-c", f"echo $MADE_FOR $({limit})"],
            "image": site.build("ENV MADE_FOR=probing"),
            "resources": {} if site.name == "rootless" else {"memory": "200Mi"},  # it may be unable to set limits
        },
        "the-tally": {"function": tally, "service": True},
    }
    result = site.run(roles=roles, code=False)
    assert result.value["count"] == 1
    expected = "probing " if site.name == "rootless" else f"probing {200 << 20}"
    assert any(f"{line} ".startswith(expected) for line in site.lines(result.id))


def test_a_service_that_fails_fails_the_job(site):
    result = site.fail(wait_for_ever, roles={"main": {}, "cache": {"command": ["sh", "-c", "exit 7"], "service": True}})
    assert (result.failure.kind, result.failure.node, result.failure.exit_code) == ("error", 1, 7)


def test_a_service_that_ignores_sigterm_is_killed_and_the_job_succeeds(site):
    ready = "${TRAINER_OUTPUT_DIR}/ready"
    roles = {
        "main": {"command": ["sh", "-c", f"until [ -e {ready} ]; do sleep 0.1; done"]},
        "deaf": {"command": ["sh", "-c", f"trap '' TERM; touch {ready}; sleep 900"], "service": True},
    }
    assert site.run(roles=roles, grace_period="1s").status == "succeeded"


@pytest.mark.on("process")
def test_tf_config_holds_tensorflows_roles_and_no_other_service(site):
    roles = {"ps": {}, "worker": {"nodes": 2}, "chief": {}, "board": {"service": True}}
    result = site.run(show, kwargs={"names": ["TF_CONFIG"]}, runtime="tensorflow-distributed", roles=roles)
    seen = shown(site, result)
    assert seen.pop("board-0") == {"TF_CONFIG": None}
    configs = {name: json.loads(variables["TF_CONFIG"]) for name, variables in seen.items()}
    cluster = configs["chief-0"]["cluster"]
    assert {role: len(addresses) for role, addresses in cluster.items()} == {"chief": 1, "ps": 1, "worker": 2}
    assert len({address for addresses in cluster.values() for address in addresses}) == 4
    for name, config in configs.items():
        assert ("{type}-{index}".format(**config["task"]), config["cluster"]) == (name, cluster)


@pytest.mark.on("process")
@pytest.mark.parametrize(
    ("runtime", "variable"), [("jax-distributed", "JAX_NUM_PROCESSES"), ("torch-direct", "PET_NNODES")]
)
def test_a_service_is_no_part_of_the_training_group(site, runtime, variable):
    roles = {"board": {"service": True}, "trainer": {"nodes": 2}}
    seen = shown(site, site.run(show, kwargs={"names": [variable]}, runtime=runtime, roles=roles))
    assert seen == {"trainer-0": {variable: "2"}, "trainer-1": {variable: "2"}, "board-0": {variable: None}}


def test_a_runtimes_command_runs_on_each_node_with_the_jobs_arguments(site):
    script = 'echo "$0 ${TRAINER_NODE_RANK}/${TRAINER_NODES} x${TRAINER_PROCESSES_PER_NODE} $A$B"'
    runtime = Runtime(
        name="own",
        launcher="plain",
        command=["sh", "-c", script],
        env={"A": "1", "B": "2"},
        defaults={"nodes": 2, "processes_per_node": 3},
    )
    job = site.job(runtime="own", args=["$(id)"], env={"B": "3"})
    result = site.client(CatalogSettings(runtimes=[runtime])).run(job)
    assert sorted(site.lines(result.id)) == ["$(id) 0/2 x3 13", "$(id) 1/2 x3 13"]


def test_the_docs_roles_example_runs(site):
    Path("job.yaml").write_text(example("Roles", "runtimes.md")["yaml"])
    result = site.client().run(Job.from_file("job.yaml").model_copy(update={"image": site.image("python")}))
    assert site.lines(result.id).count("hello") == 2


@pytest.mark.on("process")
def test_the_docs_catalog_example_runs(site):
    Path("runtimes").mkdir()
    Path("runtimes/team.yaml").write_text(example("Your own runtimes", "runtimes.md")["yaml"])
    namespace = {}
    exec(docs.blocks("runtimes.md", "python")[0], namespace)
    assert sorted(site.lines(namespace["result"].id)) == ["node 0 of 2", "node 1 of 2"]
