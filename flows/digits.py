"""The main pipeline: prepare the digits, train on two nodes, evaluate the saved weights."""

import argparse

from prefect import flow
from prefect.artifacts import create_markdown_artifact

from prefect_trainer import Job, train
from tasks.digits import EXAMPLE, evaluate, prepare_digits


def digits_job(image: str | None = None, epochs: int = 12, lr: float = 0.05) -> Job:
    job = Job.from_file(EXAMPLE / "job.yaml")
    job.image, job.args = image, ["--epochs", str(epochs), "--lr", str(lr)]
    return job


@flow(log_prints=True)
def digits(backend: str = "process", image: str | None = None, epochs: int = 12, lr: float = 0.05) -> dict:
    """Train a CNN on handwritten digits, and score it on those that were held out.

    Args:
        backend: process, docker, podman, or a saved backend's type-slug/name.
        image: An image with PyTorch, for a container backend.
        epochs: Passes over the training set.
        lr: The peak learning rate.
    """
    held_out = prepare_digits()
    result = train(digits_job(image, epochs, lr), backend)
    accuracy = evaluate(result.output, held_out)
    score = f"Accuracy on held-out digits: {accuracy:.1%}"
    create_markdown_artifact(f"## {score}\n\nOf the job `{result.id}`.", "digits-accuracy", score)
    print(f"{score}. The model is in {result.output}")
    return {"accuracy": accuracy, "output": result.output, "job": result.id}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="process")
    parser.add_argument("--image")
    digits(**vars(parser.parse_args()))
