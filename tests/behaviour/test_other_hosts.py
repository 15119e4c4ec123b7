"""Hosts that the tests do not have: SELinux, WSL2, other platforms. A real engine has its answers altered."""

import dataclasses
import os

import pytest

from prefect_trainer.engines.container import engine as container_engine
from prefect_trainer.engines.container import images
from prefect_trainer.engines.container.transport.api import Refused
from support import gpus

pytestmark = [pytest.mark.on("docker", "podman"), pytest.mark.xdist_group("gpus")]


@pytest.fixture
def api(site, monkeypatch):
    monkeypatch.setattr(container_engine, "find_api", lambda settings: site.api)
    return site.api


@pytest.mark.everywhere
def test_under_selinux_whatever_gets_a_gpu_is_unlabelled_and_the_helper_has_the_backends_settings(
    site, api, monkeypatch
):
    requests, render = [], api.container_request
    monkeypatch.setattr(api, "container_request", lambda spec: requests.append(str(render(spec))) or render(spec))
    api.facts = dataclasses.replace(api.facts, selinux=True)
    site.client(extra_options={"cap_add": ["SYS_NICE"]}).run(site.job(command=["true"], resources={"gpus": 1}))
    with_gpus = [request for request in requests if "nvidia.com/gpu=" in request or "[['gpu']]" in request]
    assert any("nvidia-smi" in request for request in with_gpus)
    assert any("start.py" in request for request in with_gpus)
    assert all("disable'" in request and "SYS_NICE" in request for request in with_gpus)


@pytest.mark.on("podman")
def test_where_cdi_names_only_all_each_node_is_kept_to_its_own_gpu_by_cuda(site, api, monkeypatch):
    create = api.create

    def as_on_wsl(spec):
        if spec.gpus not in ([], ["all"]):
            raise Refused(
                500, f"podman: setting up CDI devices: unresolvable CDI devices nvidia.com/gpu={spec.gpus[0]}"
            )
        return create(spec)

    monkeypatch.setattr(api, "create", as_on_wsl)
    result = site.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"], nodes=2, resources={"gpus": 1})
    assert len(set(result.values) & set(gpus.of_engine(site))) == 2


def test_nodes_on_the_hosts_network_are_different_hosts_to_nccl(site):
    result = site.client(network="host").run(site.job(lambda: os.environ["NCCL_HOSTID"], nodes=2))
    assert len(set(result.values)) == 2


def test_a_pull_error_that_has_only_its_detail_is_an_error():
    with pytest.raises(Refused, match="no space left"):
        images._follow("big", [{"errorDetail": {"message": "no space left"}}], None)


@pytest.mark.everywhere
def test_an_image_of_another_platform_is_not_used_and_the_pull_names_the_right_one(site, api, monkeypatch):
    found, asked, call = api.image(site.image("python")), [], api.call

    def no_registry(method, path, *rest, **options):
        if path in ("/images/create", "/images/pull"):
            asked.append(options["params"])
            raise Refused(404, "no matching manifest for linux/s390x")
        return call(method, path, *rest, **options)

    monkeypatch.setattr(api, "call", no_registry)
    assert site.client(platform=f"linux/{found['Architecture']}").run(site.job(lambda: 1)).value == 1
    _, done = site.start(lambda: 1, client=site.client(platform="linux/s390x"))
    assert "`platform`" in done.result().failure.message
    assert asked[0].get("platform") == "linux/s390x" or (asked[0]["OS"], asked[0]["Arch"]) == ("linux", "s390x")
