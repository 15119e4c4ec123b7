"""Runs programs that were written for Kubeflow's `kubeflow.trainer`: import its names from here instead."""

from prefect_trainer.kubeflow.client import TrainerClient
from prefect_trainer.kubeflow.configs import (
    ContainerBackendConfig,
    KubernetesBackendConfig,
    LocalProcessBackendConfig,
    TrainingRuntimeSource,
)
from prefect_trainer.kubeflow.initializers import (
    DATASET_PATH,
    MODEL_PATH,
    HuggingFaceDatasetInitializer,
    HuggingFaceModelInitializer,
    Initializer,
    S3DatasetInitializer,
    S3ModelInitializer,
)
from prefect_trainer.kubeflow.options import (
    ActiveDeadlineSeconds,
    Annotations,
    Labels,
    Name,
    TrainerArgs,
    TrainerCommand,
)
from prefect_trainer.kubeflow.results import Event, Runtime, RuntimeKind, RuntimeTrainer, Step, TrainerType, TrainJob
from prefect_trainer.kubeflow.trainers import (
    BuiltinTrainer,
    CustomTrainer,
    CustomTrainerContainer,
    DataFormat,
    DataType,
    LoraConfig,
    Loss,
    TorchTuneConfig,
    TorchTuneInstructDataset,
    TrainJobTemplate,
)

__all__ = [
    "DATASET_PATH",
    "MODEL_PATH",
    "ActiveDeadlineSeconds",
    "Annotations",
    "BuiltinTrainer",
    "ContainerBackendConfig",
    "CustomTrainer",
    "CustomTrainerContainer",
    "DataFormat",
    "DataType",
    "Event",
    "HuggingFaceDatasetInitializer",
    "HuggingFaceModelInitializer",
    "Initializer",
    "KubernetesBackendConfig",
    "Labels",
    "LocalProcessBackendConfig",
    "LoraConfig",
    "Loss",
    "Name",
    "Runtime",
    "RuntimeKind",
    "RuntimeTrainer",
    "S3DatasetInitializer",
    "S3ModelInitializer",
    "Step",
    "TorchTuneConfig",
    "TorchTuneInstructDataset",
    "TrainJob",
    "TrainJobTemplate",
    "TrainerArgs",
    "TrainerClient",
    "TrainerCommand",
    "TrainerType",
    "TrainingRuntimeSource",
]

_PATCHES = (
    "Container",
    "JobSetSpec",
    "JobSetTemplate",
    "JobSpec",
    "JobTemplate",
    "PodSpec",
    "PodTemplate",
    "ReplicatedJob",
    "Runtime",
    "TrainingRuntimeSpec",
)
_INSTEAD = {
    "DataCacheInitializer": "Use S3DatasetInitializer.",
    "get_tpu_num_nodes": "TPUs are not supported.",
    "update_trainjob_status": "Use prefect_trainer.node.report.",
    **{f"{name}Patch": "Use prefect_trainer.Client with a KubernetesBackend's pod_patch." for name in _PATCHES},
}


def __getattr__(name: str) -> object:
    if name in _INSTEAD:
        raise ImportError(f"{name} has no counterpart in {__name__}. {_INSTEAD[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
