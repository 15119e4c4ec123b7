"""Kubeflow's initializers, and the inputs and credentials that they stand for."""

from __future__ import annotations

from dataclasses import dataclass, field

from prefect_trainer.spec.errors import InvalidJob

DATASET_PATH = "/workspace/dataset"
MODEL_PATH = "/workspace/model"
_CREDENTIALS = {
    "access_token": "HF_TOKEN",
    "access_key_id": "AWS_ACCESS_KEY_ID",
    "secret_access_key": "AWS_SECRET_ACCESS_KEY",
}
_PLAIN = {"endpoint": "AWS_ENDPOINT_URL", "region": "AWS_DEFAULT_REGION"}


def _other_weight_formats() -> list[str]:
    return ["*.msgpack", "*.h5", "*.bin", "*.pt", "*.pth"]


@dataclass
class _HuggingFace:
    storage_uri: str
    ignore_patterns: list[str] | None = None
    access_token: str | None = field(default=None, repr=False)


@dataclass
class _S3:
    storage_uri: str
    ignore_patterns: list[str] | None = None
    endpoint: str | None = None
    access_key_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)
    region: str | None = None
    role_arn: str | None = None

    def __post_init__(self) -> None:
        if not self.storage_uri.startswith("s3://"):
            raise InvalidJob(f"storage_uri: {self.storage_uri!r} is not s3://BUCKET/KEY")


@dataclass
class HuggingFaceDatasetInitializer(_HuggingFace):
    """A data set, as `hf://OWNER/NAME`."""


@dataclass
class HuggingFaceModelInitializer(_HuggingFace):
    """A model, as `hf://OWNER/NAME`."""

    ignore_patterns: list[str] | None = field(default_factory=_other_weight_formats)


@dataclass
class S3DatasetInitializer(_S3):
    """A data set, as `s3://BUCKET/KEY`."""


@dataclass
class S3ModelInitializer(_S3):
    """A model, as `s3://BUCKET/KEY`."""

    ignore_patterns: list[str] | None = field(default_factory=_other_weight_formats)


@dataclass
class Initializer:
    """What is fetched before any node starts, to `DATASET_PATH` and `MODEL_PATH`."""

    dataset: HuggingFaceDatasetInitializer | S3DatasetInitializer | None = None
    model: HuggingFaceModelInitializer | S3ModelInitializer | None = None


def inputs_of(initializer: Initializer, *, whole_repository: bool) -> dict[str, str]:
    """Translate an initializer into a job's `inputs`.

    `whole_repository` drops any path after a repository's name. In Kubeflow such a path only tells the built-in trainer
    which files to read.
    """
    inputs = {}
    for name, part in _parts(initializer).items():
        source = part.storage_uri
        if isinstance(part, _HuggingFace):
            path = source.removeprefix("hf://").split("/")
            kind = "datasets/" if name == "dataset" else ""
            source = f"hf://{kind}{'/'.join(path[:2] if whole_repository else path)}"
        elif part.role_arn:
            raise InvalidJob(f"initializer.{name}.role_arn: not supported. Name the role in a profile: AWS_PROFILE.")
        inputs[name] = f"{source}?ignore={','.join(part.ignore_patterns)}" if part.ignore_patterns else source
    return inputs


def credentials_of(initializer: Initializer) -> dict[str, str]:
    return _variables(initializer, _CREDENTIALS)


def env_of(initializer: Initializer) -> dict[str, str]:
    return _variables(initializer, _PLAIN)


def _variables(initializer: Initializer, names: dict[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for part in _parts(initializer).values():
        for name, variable in names.items():
            if (value := getattr(part, name, None)) and found.setdefault(variable, value) != value:
                raise InvalidJob(f"initializer.model.{name}: differs from the dataset's, but a job has only one")
    return found


def _parts(initializer: Initializer) -> dict[str, _HuggingFace | _S3]:
    if not isinstance(initializer, Initializer):
        raise InvalidJob(f"initializer: expected the Initializer of {__package__}")
    parts = {name: part for name, part in vars(initializer).items() if part is not None}
    for name, part in parts.items():
        if not isinstance(part, _HuggingFace | _S3):
            raise InvalidJob(f"initializer.{name}: {type(part).__name__} is not an initializer of {__package__}")
    return parts
