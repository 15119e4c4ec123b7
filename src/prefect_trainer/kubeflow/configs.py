"""Kubeflow's backend configs, and the backend and catalog that each stands for."""

from __future__ import annotations

from typing import Any, Literal
from urllib.parse import urlencode

from pydantic import BaseModel, ConfigDict, Field

from prefect_trainer.engines.container.settings import ContainerSettings
from prefect_trainer.engines.kubernetes.settings import KubernetesSettings
from prefect_trainer.engines.process.settings import ProcessSettings
from prefect_trainer.spec.backends import BackendSettings
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.runtime import CatalogSettings


class _Config(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TrainingRuntimeSource(_Config):
    """Where runtimes come from, the first winning. Nothing is fetched unless `sources` is given."""

    sources: list[str] = Field(default_factory=lambda: ["github://kubeflow/trainer"])


class LocalProcessBackendConfig(_Config):
    """Runs nodes as local processes. An environment with extra packages is cached, whatever `cleanup_venv` says."""

    cleanup_venv: bool = True


class ContainerBackendConfig(_Config):
    """Runs nodes as Docker or Podman containers. A job's files are kept, whatever `auto_remove` says."""

    pull_policy: str = "IfNotPresent"
    auto_remove: bool = True
    container_host: str | None = None
    container_runtime: Literal["docker", "podman"] | None = None
    runtime_source: TrainingRuntimeSource = Field(default_factory=TrainingRuntimeSource)
    dataset_initializer_image: str = "ghcr.io/kubeflow/trainer/dataset-initializer:latest"
    model_initializer_image: str = "ghcr.io/kubeflow/trainer/model-initializer:latest"
    initializer_timeout: int = 600


class KubernetesBackendConfig(_Config):
    """Runs nodes as the pods of plain Jobs. `storage_claim` is our addition: the claim that keeps a job's files."""

    namespace: str | None = None
    config_file: str | None = None
    context: str | None = None
    client_configuration: Any = None
    storage_claim: str | None = None


BackendConfig = KubernetesBackendConfig | LocalProcessBackendConfig | ContainerBackendConfig


def backend_of(config: BackendConfig) -> BackendSettings:
    if isinstance(config, LocalProcessBackendConfig):
        return ProcessSettings()
    if isinstance(config, ContainerBackendConfig):
        return _container(config)
    if not isinstance(config, KubernetesBackendConfig):
        raise InvalidJob(
            f"backend_config: expected one of the three configs of {__package__}, "
            f"found {type(config).__module__}.{type(config).__name__}"
        )
    if config.client_configuration is not None:
        raise InvalidJob("client_configuration: a job outlives your program, and so this object. Give config_file.")
    return KubernetesSettings(
        namespace=config.namespace,
        context=config.context,
        kubeconfig=config.config_file,
        storage_claim=config.storage_claim,
    )


def catalog_of(config: BackendConfig) -> CatalogSettings:
    if isinstance(config, KubernetesBackendConfig):
        given = {"context": config.context, "kubeconfig": config.config_file, "optional": "true"}
        query = urlencode({name: value for name, value in given.items() if value})
        return CatalogSettings(sources=[f"kubernetes://{config.namespace or ''}?{query}"])
    if isinstance(config, ContainerBackendConfig):
        source = config.runtime_source
        if source.model_fields_set or source != TrainingRuntimeSource():
            return CatalogSettings(sources=[text.removeprefix("file://") for text in source.sources])
    return CatalogSettings()


def _container(config: ContainerBackendConfig) -> ContainerSettings:
    for name in ("dataset_initializer_image", "model_initializer_image"):
        if getattr(config, name) != ContainerBackendConfig.model_fields[name].default:
            raise InvalidJob(f"{name}: inputs are fetched by the launching machine, in no image. Leave it out.")
    policies = {policy.lower(): policy for policy in ("IfNotPresent", "Always", "Never")}
    if config.pull_policy.lower() not in policies:
        raise InvalidJob(f"pull_policy: {config.pull_policy!r} is not one of {', '.join(policies.values())}")
    return ContainerSettings(
        engine=config.container_runtime or "auto",
        host=config.container_host,
        pull_policy=policies[config.pull_policy.lower()],
    )
