"""Fine-tune a language model with the built-in trainer, and check that it got better on held-out data."""

import argparse
from pathlib import Path
from typing import Any, Literal

from prefect import flow

from prefect_trainer import Job, train

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune.yaml"


@flow(log_prints=True)
def finetune(
    model: str = "distilbert/distilgpt2",
    dataset: str | None = None,
    method: Literal["lora", "full"] = "lora",
    settings: dict[str, Any] | None = None,
    nodes: int = 2,
    gpus: int = 0,
    backend: str = "process",
    image: str | None = None,
    catalog: str | None = None,
) -> dict:
    """Fine-tune a language model on text or chats, with no code.

    Args:
        model: owner/name on Hugging Face, an s3:// address, or a folder.
        dataset: JSON Lines, CSV or Parquet: a path, hf://datasets/owner/name or s3://. By default a tiny example.
        method: Train low-rank adapters, or every weight.
        settings: More settings of the trainer, such as {"epochs": 3, "batch_size": 4}.
        nodes: How many nodes.
        gpus: For each node.
        backend: process, docker, podman, or a saved backend's type-slug/name.
        image: An image with PyTorch, instead of the runtime's.
        catalog: A saved catalog's runtime-catalog/name.
    """
    kwargs = {"model": model, "dataset": dataset, "method": method}
    if not dataset:
        example = Job.from_file(EXAMPLE)
        kwargs = example.kwargs | kwargs | {"dataset": example.inputs["dataset"]}
        if "epochs" in (settings or {}):
            del kwargs["max_steps"]
    job = Job(
        name="finetune",
        runtime="llm-finetune",
        kwargs=kwargs | (settings or {}),
        nodes=nodes,
        resources={"gpus": gpus},
        image=image,
    )
    result = train(job, backend, catalog)
    before, after = result.value.get("eval_loss_before"), result.value.get("eval_loss")
    print(f"The model is in {result.output}/model")
    if after is not None:
        print(f"Held-out loss went from {before:.3f} to {after:.3f}")
        if not after < before:
            raise RuntimeError("Fine-tuning did not lower the held-out loss. Try a lower learning_rate, or more data.")
    return result.value | {"model": f"{result.output}/model", "job": result.id}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    for option in ("--model", "--dataset", "--method", "--backend", "--image"):
        parser.add_argument(option)
    finetune(**vars(parser.parse_args()))
