"""Kubeflow's SDK, with a local runtime source, no pull, and a poll every 0.1 s instead of every 2 s."""

import json
import runpy
import sys
import time
from pathlib import Path

from kubeflow.trainer import ContainerBackendConfig, CustomTrainer, TrainerClient, TrainingRuntimeSource

setting = json.loads(sys.argv[1])
function = runpy.run_path(f"{setting['programs']}/all_reduce.py")["main"]
pod = {"spec": {"containers": [{"name": "node", "image": setting["image"]}]}}
manifest = {
    "kind": "ClusterTrainingRuntime",
    "metadata": {"name": "torch-distributed", "labels": {"trainer.kubeflow.org/framework": "torch"}},
    "spec": {"template": {"spec": {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": pod}}}]}}},
}
source = Path("runtime.yaml").absolute()
source.write_text(json.dumps(manifest))
config = ContainerBackendConfig(
    container_runtime="docker", pull_policy="Never", runtime_source=TrainingRuntimeSource(sources=[str(source)])
)

print(json.dumps("ready"), flush=True)
for line in sys.stdin:
    nodes, processes = json.loads(line)
    began = time.perf_counter()
    client = TrainerClient(config)
    # On Docker this count only sets the number of processes. No GPU is asked for.
    trainer = CustomTrainer(function, num_nodes=nodes, resources_per_node={"gpu": processes}, env=setting["env"])
    name = client.train(trainer=trainer)
    try:
        client.wait_for_job_status(name, polling_interval=0.1)
        seconds = time.perf_counter() - began
        output = "".join(client.get_job_logs(name))  # read for the check, so off the clock
    finally:
        began = time.perf_counter()
        client.delete_job(name)
    print(json.dumps([seconds + time.perf_counter() - began, output]), flush=True)
