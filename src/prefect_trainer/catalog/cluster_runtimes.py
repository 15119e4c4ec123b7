"""The catalog source `kubernetes://[NAMESPACE][?context=NAME&kubeconfig=PATH&optional=true]`."""

from __future__ import annotations

from typing import Any
from urllib.parse import parse_qsl, urlsplit

from prefect_trainer.spec.errors import InvalidJob

_API = "/apis/trainer.kubeflow.org/v1alpha1"
_OPTIONS = {"context", "kubeconfig", "optional"}


def read(source: str) -> list[dict[str, Any]]:
    """Fetch the namespace's TrainingRuntimes, then the ClusterTrainingRuntimes. The first of a name wins."""
    # Imported here, since engines import the catalog's users.
    from prefect_trainer.engines.kubernetes.api import log_in
    from prefect_trainer.engines.kubernetes.settings import OBJECT_NAME

    url = urlsplit(source)
    options = dict(parse_qsl(url.query, keep_blank_values=True))
    if url.path.strip("/") or options.keys() - _OPTIONS or (url.netloc and not OBJECT_NAME.fullmatch(url.netloc)):
        raise InvalidJob(
            f"sources: {source!r} is not kubernetes://[NAMESPACE][?context=NAME&kubeconfig=PATH&optional=true]"
        )
    api = log_in(options.get("kubeconfig"), options.get("context"), url.netloc)
    paths = (f"{_API}/namespaces/{api.namespace}/trainingruntimes", f"{_API}/clustertrainingruntimes")
    lists = [found for path in paths if (found := api.find("GET", path))]
    if not lists and options.get("optional") != "true":
        raise InvalidJob(f"sources: {source}: the cluster at {api.server} has no Kubeflow runtime definitions")
    return [item for found in lists for item in found["items"]]
