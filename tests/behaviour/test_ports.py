"""What a job listens on, and who gets in."""

import ipaddress
import json
import os
import socket
import time
from contextlib import ExitStack

import psutil
import pytest

from prefect_trainer import node
from support import hosts
from support.launchers import assert_counted_once, counter, counting, release
from support.sites import DIRECT


def meet_and_wait():
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    print("met at", os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
    while not node.should_stop():
        time.sleep(0.05)


def listeners(site, job_id):
    found = (each for process in site.processes(job_id) for each in process.net_connections())
    return {each.laddr for each in found if each.status == psutil.CONN_LISTEN}


@pytest.mark.on("process", DIRECT)
@pytest.mark.long
def test_a_torch_job_on_one_machine_listens_on_loopback_alone(site):
    job_id, _ = site.start(meet_and_wait, torch=True, nodes=2)
    site.wait_for_line(job_id, "met at", 2)
    found, store = listeners(site, job_id), int(site.lines(job_id, regex="met at")[0].split()[-1])
    site.client().stop(job_id)
    assert store in {port for _, port in found}
    assert [each for each in found if not ipaddress.ip_address(each.ip).is_loopback] == []


@pytest.mark.on("ssh", "slurm")
@pytest.mark.slow
def test_on_several_machines_torchs_store_listens_on_the_jobs_address_alone(site):
    job_id, _ = site.start(meet_and_wait, torch=True, nodes=2)
    site.wait_for_line(job_id, "met at", 2)
    address, port = site.lines(job_id, regex="met at")[0].split()[-2:]
    listed = hosts.as_root(site.host_of(job_id, "node-0"), "ss", "-Hltn", f"sport = :{port}")
    site.client().stop(job_id)
    assert [line.split()[3] for line in listed.splitlines()] == [f"{address}:{port}"]


@pytest.mark.on("process")
def test_callers_without_the_token_are_dropped_and_do_not_disturb_the_job(site):
    job_id, done = site.start(**counter(site).model_dump(exclude_unset=True))
    counting(site)
    (head,) = listeners(site, job_id)
    with ExitStack() as stack:
        wrong, *silent = (stack.enter_context(socket.create_connection(head, 60)) for _ in range(20))
        wrong.sendall(b"x" * 32)
        assert [caller.recv(1) for caller in (wrong, *silent)] == [b""] * 20
    release(site, job_id)
    assert len(done.result().attempts) == 1
    assert_counted_once(site, job_id)


@pytest.mark.on("kubernetes")
def test_only_a_jobs_own_pods_are_admitted_and_their_spec_holds_no_token(site):
    """The test cluster's network does not enforce policies, so this looks at the object."""
    job_id, done = site.start(**counter(site, env={"HF_TOKEN": "hf_0123456789"}).model_dump(exclude_unset=True))
    counting(site)
    (policy,), pods = site.objects("networkpolicies", job_id), site.objects("pods", job_id)
    own = policy["spec"]["podSelector"]
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": own}]}]
    assert own["matchLabels"]["prefect-trainer.job"] == job_id
    assert [own["matchLabels"].items() <= pod["metadata"]["labels"].items() for pod in pods] == [True, True]
    assert "hf_0123456789" not in json.dumps(pods) and '\\"token\\"' not in json.dumps(pods)
    release(site, job_id)
    assert done.result().status == "succeeded"
