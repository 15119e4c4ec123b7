"""What to train, in Kubeflow's terms."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

from prefect_trainer.kubeflow.initializers import Initializer
from prefect_trainer.kubeflow.results import Runtime

PYPI = "https://pypi.org/simple"


@dataclass
class CustomTrainer:
    """A function, called with `func_args` in each process of each node."""

    func: Callable[..., Any]
    func_args: dict[str, Any] | None = None
    image: str | None = None
    packages_to_install: list[str] | None = None
    pip_index_urls: list[str] = field(default_factory=lambda: os.environ.get("DEFAULT_PIP_INDEX_URLS", PYPI).split(","))
    num_nodes: int | None = None
    resources_per_node: dict[str, Any] | None = None
    env: dict[str, str] | None = None


@dataclass
class CustomTrainerContainer:
    """An image that holds its own program, run once on each node."""

    image: str
    num_nodes: int | None = None
    resources_per_node: dict[str, Any] | None = None
    env: dict[str, str] | None = None


class DataType(Enum):
    BF16 = "bf16"
    FP32 = "fp32"


class Loss(Enum):
    CEWithChunkedOutputLoss = "torchtune.modules.loss.CEWithChunkedOutputLoss"


class DataFormat(Enum):
    JSON = "json"
    CSV = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"
    TEXT = "text"
    XML = "xml"


@dataclass
class TorchTuneInstructDataset:
    """How to read a data set of instructions and answers."""

    source: DataFormat | None = None
    split: str | None = None
    train_on_input: bool | None = None
    new_system_prompt: str | None = None
    column_map: dict[str, str] | None = None


@dataclass
class LoraConfig:
    """The settings for training low-rank adapters instead of every weight."""

    apply_lora_to_mlp: bool | None = None
    apply_lora_to_output: bool | None = None
    lora_attn_modules: list[str] = field(default_factory=lambda: ["q_proj", "v_proj", "output_proj"])
    lora_rank: int | None = None
    lora_alpha: int | None = None
    lora_dropout: float | None = None
    quantize_base: bool | None = None
    use_dora: bool | None = None


@dataclass
class TorchTuneConfig:
    """The settings of a fine-tuning."""

    dtype: DataType | None = None
    batch_size: int | None = None
    epochs: int | None = None
    loss: Loss | None = None
    num_nodes: int | None = None
    peft_config: LoraConfig | None = None
    dataset_preprocess_config: TorchTuneInstructDataset | None = None
    resources_per_node: dict[str, Any] | None = None


@dataclass
class BuiltinTrainer:
    """Fine-tunes the initializer's model on its data set, with the runtime `llm-finetune`."""

    config: TorchTuneConfig


Trainer = CustomTrainer | CustomTrainerContainer | BuiltinTrainer


@dataclass
class TrainJobTemplate:
    """Arguments for `train(**template)`."""

    trainer: CustomTrainer
    runtime: str | Runtime | None = None
    initializer: Initializer | None = None

    def keys(self) -> list[str]:
        return [item.name for item in fields(self)]

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]
