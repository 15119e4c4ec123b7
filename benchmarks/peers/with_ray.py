"""ddp.py's training under Ray Train, on a cluster of this one machine."""

import os
import sys

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

folder, seconds = sys.argv[1:]


def train():
    import ddp

    with open(f"{folder}/output", "a") as output:
        os.dup2(output.fileno(), 1)
        ddp.train(folder, seconds)


ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
run = RunConfig(storage_path=folder, failure_config=FailureConfig(max_failures=1))
TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=run).fit()
ray.shutdown()
with open(f"{folder}/output") as output:
    print(output.read())
