"""A `TorchTuneConfig`, as the `kwargs` of `llm-finetune`."""

from __future__ import annotations

from typing import Any

from prefect_trainer.kubeflow.trainers import (
    DataFormat,
    DataType,
    LoraConfig,
    TorchTuneConfig,
    TorchTuneInstructDataset,
)
from prefect_trainer.spec.errors import InvalidJob

_READABLE = (DataFormat.JSON, DataFormat.CSV, DataFormat.PARQUET)
_MLP_LAYERS = ["gate_proj", "up_proj", "down_proj"]


def finetune_kwargs(config: TorchTuneConfig) -> dict[str, Any]:
    """Translate the config into `kwargs`. `loss` needs no setting: its one value is cross-entropy."""
    kwargs: dict[str, Any] = {
        "dtype": config.dtype and DataType(config.dtype).value,
        "batch_size": config.batch_size,
        "epochs": config.epochs,
    }
    if config.peft_config:
        kwargs |= _lora(config.peft_config)
    if config.dataset_preprocess_config:
        kwargs |= _dataset(config.dataset_preprocess_config)
    return {name: value for name, value in kwargs.items() if value is not None}


def _lora(lora: LoraConfig) -> dict[str, Any]:
    if lora.quantize_base:
        raise InvalidJob("peft_config.quantize_base: llm-finetune does not quantize. Leave it out.")
    # From torchtune's names of layers to those of Transformers.
    layers = ["o_proj" if name == "output_proj" else name for name in lora.lora_attn_modules]
    layers += _MLP_LAYERS if lora.apply_lora_to_mlp else []
    layers += ["lm_head"] if lora.apply_lora_to_output else []
    if not layers:
        raise InvalidJob("peft_config.lora_attn_modules: is empty, so no layer would be trained")
    return {
        "method": "lora",
        "lora_modules": layers,
        "lora_rank": lora.lora_rank,
        "lora_alpha": lora.lora_alpha,
        "lora_dropout": lora.lora_dropout,
        "lora_dora": lora.use_dora,
    }


def _dataset(dataset: TorchTuneInstructDataset) -> dict[str, Any]:
    where = "dataset_preprocess_config"
    if dataset.source and (source := DataFormat(dataset.source)) not in _READABLE:
        raise InvalidJob(f"{where}.source: llm-finetune reads JSON, CSV and Parquet, not {source.value}")
    if dataset.split not in (None, "train"):
        raise InvalidJob(f"{where}.split: only 'train' is supported. Name the files that you want in storage_uri.")
    if dataset.new_system_prompt:
        raise InvalidJob(f"{where}.new_system_prompt: not supported. Put the prompt in the data set.")
    renamed = {name: column for name, column in (dataset.column_map or {}).items() if name != column}
    # torchtune's `input` is the user's message.
    columns = {"instruction" if name == "input" else name: column for name, column in renamed.items()}
    return {"train_on_prompt": dataset.train_on_input, "columns": columns}
