"""The one line that differs, and what the programs share. Each is run as `PROGRAM MODULE RUNTIMES IMAGE`."""

import importlib
import json
import sys

sdk = importlib.import_module(sys.argv[1])
options = importlib.import_module("kubeflow.trainer.options") if sys.argv[1] == "kubeflow.trainer" else sdk
RUNTIMES, IMAGE = sys.argv[2:4]


def new_client():
    source = sdk.TrainingRuntimeSource(sources=[f"file://{RUNTIMES}"])
    config = sdk.ContainerBackendConfig(container_runtime="docker", pull_policy="never", runtime_source=source)
    return sdk.TrainerClient(backend_config=config)


def say(what, answer):
    print(f"ANSWER {json.dumps([what, answer])}", flush=True)


def raised(work):
    """The built-in type that a program would catch."""
    try:
        work()
    except Exception as error:
        return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return None


def summary(job):
    steps = [[step.name, step.status, step.device, step.device_count] for step in job.steps]
    return [job.status, job.num_nodes, repr(job.runtime), steps, job.creation_timestamp.tzinfo is not None]
