"""TorchX's `local_docker`: static rendezvous, no pull, workspace, tee or limits, and a poll every 0.1 s."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import docker
from torchx.components import dist
from torchx.runner import get_runner
from torchx.specs import Resource, parse_app_handle

setting = json.loads(sys.argv[1])
engine = docker.from_env()
image = engine.images.get(setting["image"]).id  # it tries to pull any image that is given by name
had_network = "torchx" in [network.name for network in engine.networks.list()]
runner = get_runner()
runner.scheduler_run_opts("local_docker")

print(json.dumps("ready"), flush=True)
for line in sys.stdin:
    nodes, processes = json.loads(line)
    began = time.perf_counter()
    app = dist.ddp(
        script="/programs/all_reduce.py",
        image=image,
        j=f"{nodes}x{processes}",
        env=dict(setting["env"]),
        rdzv_backend="static",
        mounts=["type=bind", f"src={setting['programs']}", "dst=/programs", "readonly"],
        tee=0,
    )
    app.roles[0].resource = Resource(cpu=-1, gpu=0, memMB=-1)
    handle = runner.run(app, "local_docker")
    try:
        runner.wait(handle, wait_interval=0.1).raise_for_status()
        seconds = time.perf_counter() - began
        # Read for the check, so off the clock.
        output = "".join(text for node in range(nodes) for text in runner.log_lines(handle, app.roles[0].name, node))
    finally:
        began = time.perf_counter()  # TorchX removes nothing itself
        label = f"torchx.pytorch.org/app-id={parse_app_handle(handle)[2]}"
        with ThreadPoolExecutor() as pool:
            found = engine.api.containers(all=True, filters={"label": label})
            list(pool.map(lambda container: engine.api.remove_container(container, force=True), found))
    print(json.dumps([seconds + time.perf_counter() - began, output]), flush=True)

if not had_network:
    with suppress(docker.errors.APIError):  # never made, or another TorchX job has joined it
        engine.api.remove_network("torchx")
