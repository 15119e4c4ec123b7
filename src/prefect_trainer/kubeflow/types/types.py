"""The same classes as in `prefect_trainer.kubeflow`, where Kubeflow defines them."""

from prefect_trainer import kubeflow


def __getattr__(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(kubeflow, name)
