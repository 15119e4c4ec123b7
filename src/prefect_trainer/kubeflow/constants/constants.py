"""Kubeflow's constants, which programs compare statuses and steps with."""

from prefect_trainer.kubeflow.initializers import DATASET_PATH as DATASET_PATH
from prefect_trainer.kubeflow.initializers import MODEL_PATH as MODEL_PATH

TRAINJOB_CREATED = "Created"
TRAINJOB_RUNNING = "Running"
TRAINJOB_COMPLETE = "Complete"
TRAINJOB_FAILED = "Failed"
POD_PENDING = "Pending"
POD_SUCCEEDED = "Succeeded"
NODE = "node"
LAUNCHER = "launcher"
DATASET_INITIALIZER = "dataset-initializer"
MODEL_INITIALIZER = "model-initializer"
WORKSPACE_PATH = "/workspace"
DEFAULT_TRAINING_RUNTIME = "torch-distributed"
GPU_LABEL = "nvidia.com/gpu"
CPU_LABEL = "cpu"
