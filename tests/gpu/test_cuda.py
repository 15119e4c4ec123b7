"""Real CUDA and NCCL, on the process backend. They need no Prefect, and skip on a machine without a GPU."""

import importlib.util
import os
import time

import pytest

from prefect_trainer import InvalidJob, node
from prefect_trainer._remote.common import machine
from support.waiting import until

pytestmark = [pytest.mark.gpu, pytest.mark.on("process"), pytest.mark.xdist_group("gpus")]


@pytest.fixture(autouse=True)
def present():
    found = machine.allowed_gpus()
    if not (found and os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch")):
        pytest.skip("needs an NVIDIA GPU and PyTorch")
    return found


def cuda_devices():
    import torch

    return [f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(torch.cuda.device_count())]


def compute_on_each_device():
    import torch

    return {gpu: torch.ones(8, device=f"cuda:{n}").sum().item() for n, gpu in enumerate(cuda_devices())}


def fit_a_line():
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for step in range(60):
        x = torch.randn(64, 1, device=device)
        loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        node.report(step=step, loss=loss.detach())
    ranks = torch.ones(1, device=device)
    dist.all_reduce(ranks)
    found = {"backend": dist.get_backend(), "ranks": ranks[0], "slope": model.module.weight.detach()[0, 0]}
    dist.destroy_process_group()
    return found


def allocate_too_much():
    import torch

    torch.empty(2 * torch.cuda.get_device_properties(0).total_memory, dtype=torch.uint8, device="cuda")


def hold_until(flag):
    compute_on_each_device()
    print("holding")
    while not os.path.exists(flag):
        time.sleep(0.05)
    return time.time()


def start_time():
    began = time.time()
    compute_on_each_device()
    return began


@pytest.mark.parametrize("way", ["count", "all", "index", "uuid"])
def test_cuda_computes_on_exactly_the_gpus_that_were_asked_for(site, present, way):
    asked, expected = {
        "count": (1, present[:1]),
        "all": ("all", present),
        "index": ([len(present) - 1], present[-1:]),
        "uuid": (present[-1:], present[-1:]),
    }[way]
    result = site.run(compute_on_each_device, resources={"gpus": asked}, processes_per_node=1)
    assert result.value == dict.fromkeys(expected, 8)
    assert result.attempts[0].nodes[0].gpus == expected


def test_a_job_that_asks_for_no_gpus_sees_none(site):
    assert site.run(cuda_devices).value == []


def test_more_gpus_than_the_machine_has_are_refused(site, present):
    with pytest.raises(InvalidJob, match=f"this engine has {len(present)}"):
        site.run(cuda_devices, resources={"gpus": len(present) + 1})


@pytest.mark.parametrize("runtime", ["torch-distributed", "torch-direct"])
def test_a_model_trains_with_nccl_on_every_gpu(site, present, runtime):
    result = site.run(fit_a_line, runtime=runtime, resources={"gpus": "all"})
    assert result.values == [{"backend": "nccl", "ranks": len(present), "slope": pytest.approx(3, abs=0.01)}] * len(
        present
    )
    assert result.metrics["loss"] < 1e-4


def test_a_model_trains_with_nccl_across_nodes(site, present):
    if len(present) < 2:
        pytest.skip("needs two GPUs")
    result = site.run(fit_a_line, torch=True, nodes=2, resources={"gpus": 1})
    assert result.values == [{"backend": "nccl", "ranks": 2, "slope": pytest.approx(3, abs=0.01)}] * 2


def test_running_out_of_gpu_memory_is_diagnosed(site):
    failure = site.fail(allocate_too_much, torch=True, resources={"gpus": 1}).failure
    assert failure.kind == "out_of_memory"
    assert "CUDA out of memory" in failure.message
    assert "batch size" in failure.remedy


def test_two_jobs_take_turns_on_one_gpu(site, tmp_path):
    flag = tmp_path / "go"
    first, holder = site.start(hold_until, kwargs={"flag": flag}, resources={"gpus": [0]})
    site.wait_for_line(first, "holding")
    second, waiter = site.start(start_time, resources={"gpus": [0]})
    queued = until(lambda: [event for event in site.client().events(second) if event.verb == "queued"])
    assert f"{first} holds GPU 0" in queued[0].message
    flag.touch()
    assert holder.result().value < waiter.result().value
