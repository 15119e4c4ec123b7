"""The digits as three jobs that are joined by their outputs. It runs as it is on every backend."""

import argparse
from importlib.resources import files

from prefect import flow

from prefect_trainer import Job, train
from prefect_trainer.tasks import download_output
from tasks.digits import EXAMPLE


@flow(log_prints=True)
def digits_jobs(backend: str = "process", image: str | None = None, to: str | None = None) -> dict:
    """Prepare, train and evaluate, each as a job.

    Args:
        backend: A backend's name, or a saved one's type-slug/name. On Kubernetes it needs a claim or an s3:// root.
        image: An image with PyTorch, for any backend but processes.
        to: A folder on this machine for the model.
    """

    def run(script: str, inputs: dict[str, str], **fields):
        return train(
            Job(name=f"digits-{script}", script=EXAMPLE / f"{script}.py", image=image, inputs=inputs, **fields), backend
        )

    # scikit-learn bundles these (Alpaydin and Kaynak, UCI, CC BY 4.0).
    prepared = run("prepare", {"raw": str(files("sklearn") / "datasets/data/digits.csv.gz")}, runtime="plain")
    splits = {"splits/digits": f"{prepared.output}/splits"}
    trained = run("train", splits, args=["--data", "splits/digits"], nodes=2, retries=1)
    scored = run("evaluate", splits | {"weights": f"{trained.output}/model.pt"}, runtime="plain")
    if to:
        download_output(trained, to, "model.pt")
    print(f"Accuracy on held-out digits: {scored.metrics['accuracy']:.1%}. The model is in {trained.output}")
    return {"accuracy": scored.metrics["accuracy"], "output": trained.output, "job": trained.id}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="process")
    parser.add_argument("--image")
    parser.add_argument("--to")
    digits_jobs(**vars(parser.parse_args()))
