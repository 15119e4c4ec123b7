"""The main pipeline: prepare the digits, train on two nodes, evaluate the saved weights."""

import argparse
from tempfile import TemporaryDirectory

from prefect import flow
from prefect.artifacts import create_markdown_artifact

from prefect_trainer import Job, train
from prefect_trainer.blocks import SlurmBackend, SSHBackend
from prefect_trainer.tasks import download_output
from tasks.digits import EXAMPLE, evaluate, prepare_digits


def digits_job(image: str | None = None, epochs: int = 12, lr: float = 0.05) -> Job:
    job = Job.from_file(EXAMPLE / "job.yaml")
    job.image, job.args = image, ["--epochs", str(epochs), "--lr", str(lr)]
    return job


def machines(backend: str, **settings: str | None) -> SSHBackend | SlurmBackend:
    kind, _, address = backend.partition(":")
    if kind not in ("ssh", "slurm"):
        raise ValueError(f"setup and output_root are for ssh:HOST,HOST and slurm:LOGIN, and not for {backend}")
    given = {name: value for name, value in settings.items() if value}
    return SSHBackend(hosts=address, **given) if kind == "ssh" else SlurmBackend(login=address, **given)


@flow(log_prints=True)
def digits(
    backend: str = "process",
    image: str | None = None,
    epochs: int = 12,
    lr: float = 0.05,
    setup: str | None = None,
    output_root: str | None = None,
) -> dict:
    """Train a CNN on handwritten digits, and score it on those that were held out.

    Args:
        backend: process, docker, podman, ssh:HOST,HOST, slurm:LOGIN, or a saved backend's type-slug/name.
        image: An image with PyTorch, for a container backend.
        epochs: Passes over the training set.
        lr: The peak learning rate.
        setup: For SSH and Slurm, a line that sets up a Python with PyTorch.
        output_root: For SSH and Slurm, a folder that the machines share.
    """
    held_out = prepare_digits()
    where = machines(backend, setup=setup, output_root=output_root) if setup or output_root else backend
    result = train(digits_job(image, epochs, lr), where)
    with TemporaryDirectory() as folder:
        download_output(result, folder, "model.pt")
        accuracy = evaluate(folder, held_out)
    score = f"Accuracy on held-out digits: {accuracy:.1%}"
    create_markdown_artifact(f"## {score}\n\nOf the job `{result.id}`.", "digits-accuracy", score)
    print(f"{score}. The model is in {result.output}")
    return {"accuracy": accuracy, "output": result.output, "job": result.id}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="process")
    parser.add_argument("--image")
    parser.add_argument("--setup")
    parser.add_argument("--output-root")
    digits(**vars(parser.parse_args()))
