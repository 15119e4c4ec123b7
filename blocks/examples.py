"""Save one example of each block, to pick in a run's form and to edit in the UI."""

from prefect.exceptions import ObjectAlreadyExists

from prefect_trainer.blocks import ContainerBackend, KubernetesBackend, ProcessBackend, Runtime, RuntimeCatalog

EXAMPLES = {
    "this-machine": ProcessBackend(),
    "local-engine": ContainerBackend(ulimits={"memlock": "-1"}),
    "cluster": KubernetesBackend(namespace="training", storage_claim="training-output"),
    "team": RuntimeCatalog(
        runtimes=[
            Runtime(
                name="patient-torch",
                image="pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime",
                description="PyTorch, retried, and watched for stalls.",
                defaults={"retries": 3, "stall_timeout": "15m"},
            )
        ]
    ),
}


def save_examples() -> list[str]:
    """Gives their type-slug/names. One that exists is left as it is, as it may have been edited."""
    for name, block in EXAMPLES.items():
        try:
            block.model_copy().save(name)
        except ValueError as error:
            if not isinstance(error.__cause__, ObjectAlreadyExists):
                raise
    return [f"{block.get_block_type_slug()}/{name}" for name, block in EXAMPLES.items()]


if __name__ == "__main__":
    print("\n".join(save_examples()))
