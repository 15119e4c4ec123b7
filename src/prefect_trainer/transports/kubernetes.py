"""A cluster's API as plain JSON, for the catalog and for the engine.

The official client logs in and makes the connections. Its models are left out: they are slow on long lists, and drop
the fields that they do not know.
"""

from __future__ import annotations

import json
import os
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3
import yaml

from prefect_trainer.spec.errors import EngineError, EngineUnavailable, InvalidJob

Object = dict[str, Any]

TIMEOUT = 30  # for any answer; a log that is quiet for this long is opened again
TRIES = 5
_GROUPS = {"jobs": "/apis/batch/v1"}
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Refused(EngineError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes refused: {message}")
        self.status = status


class Api:
    def __init__(self, configuration: Any, namespace: str, kubeconfig: str | None, context: str | None) -> None:
        from kubernetes.client.rest import RESTClientObject

        self.namespace, self.kubeconfig, self.context = namespace, kubeconfig, context
        self.server: str = configuration.host.rstrip("/")
        configuration.connection_pool_maxsize = 1024  # each node's log holds one
        self._configuration = configuration
        self._pool: urllib3.PoolManager = RESTClientObject(configuration).pool_manager

    def path(self, kind: str, name: str = "") -> str:
        return f"{_GROUPS.get(kind, '/api/v1')}/namespaces/{self.namespace}/{kind}/{name}".rstrip("/")

    def call(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        answer: Object = json.loads(self._send(method, path, body, query, stream=False).data)
        return answer

    def find(self, method: str, path: str, body: Object | None = None, **query: str) -> Object | None:
        """None if there is no such object."""
        try:
            return self.call(method, path, body, **query)
        except Refused as error:
            if error.status != 404:
                raise
            return None

    def items(self, kind: str, **query: str) -> list[Object]:
        return self.call("GET", self.path(kind), None, **query)["items"] or []

    def create(self, manifest: Object, **query: str) -> Object:
        return self.call("POST", self.path(f"{manifest['kind'].lower()}s"), manifest, fieldValidation="Strict", **query)

    def delete_all(self, kind: str, selector: str, **query: str) -> None:
        self.call("DELETE", self.path(kind), None, labelSelector=selector, propagationPolicy="Background", **query)

    def stream(self, path: str, **query: str) -> Iterator[bytes]:
        """It ends without an error when the connection drops or stays quiet."""
        response = self._send("GET", path, None, query, stream=True)
        try:
            with suppress(urllib3.exceptions.HTTPError):
                yield from response.stream(1 << 16)
        finally:
            response.close()
            response.release_conn()

    def _send(self, method: str, path: str, body: Object | None, query: dict[str, str], stream: bool) -> Any:
        for tried in range(TRIES):
            wait = 0.1 * 2**tried * (1 + random.SystemRandom().random())
            try:
                response = self._pool.request(
                    method,
                    f"{self.server}{path}?{urlencode(query)}",
                    body=None if body is None else json.dumps(body).encode(),
                    headers=self._headers(method),
                    timeout=urllib3.Timeout(connect=min(TIMEOUT, 10), read=TIMEOUT),
                    retries=False,
                    preload_content=not stream,
                )
            except urllib3.exceptions.HTTPError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise EngineError(f"Kubernetes at {self.server} is not trusted: {error}") from None
                cause = str(error)
                if tried:  # one more try covers a connection that had gone stale; callers ride out an outage
                    break
            else:
                if response.status < 300:
                    return response
                cause = _message(response)
                if response.status == 409 and method == "POST" and tried and body and "name" in body["metadata"]:
                    # The try whose answer was lost had made it.
                    return self._send("GET", f"{path}/{body['metadata']['name']}", None, {}, stream=False)
                if response.status != 429 and response.status < 500:
                    raise Refused(response.status, cause)
                asked = response.headers.get("Retry-After", "")
                wait = max(wait, min(int(asked), 10)) if asked.isdecimal() else wait
            if tried < TRIES - 1:
                time.sleep(wait)
        raise EngineUnavailable(f"Kubernetes at {self.server} does not answer: {cause}")

    def _headers(self, method: str) -> dict[str, str]:
        # Asked for each time, as that is what renews an expiring token.
        login = {each["key"]: each["value"] for each in self._configuration.auth_settings().values() if each["value"]}
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return login | {"Content-Type": kind, "User-Agent": "prefect-trainer"}


def log_in(kubeconfig: str | None, context: str | None, namespace: str | None) -> Api:
    try:
        from kubernetes import config
        from kubernetes.client import Configuration
    except ImportError:
        raise InvalidJob("Kubernetes needs its client: pip install 'prefect-trainer[kubernetes]'") from None
    configuration = Configuration()
    kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
    if not kubeconfig and not context and os.environ.get("KUBERNETES_SERVICE_HOST"):
        try:
            config.load_incluster_config(client_configuration=configuration)
            return Api(configuration, namespace or _POD_NAMESPACE.read_text().strip(), None, None)
        except (config.ConfigException, OSError) as error:
            raise InvalidJob(f"kubeconfig: none is set, and this pod's own account cannot be used: {error}") from None
    paths = filter(None, (kubeconfig or "~/.kube/config").split(os.pathsep))
    files = os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in paths)
    try:
        config.load_kube_config(files, context, configuration, persist_config=False)
        contexts = config.kube_config.KubeConfigMerger(files).config
    except (config.ConfigException, OSError, TypeError) as error:
        field = "context" if context and context in str(error) else "kubeconfig"
        raise InvalidJob(f"{field}: cannot log in with {files}: {error}") from None
    except yaml.YAMLError:  # its message quotes the file, which holds credentials
        raise InvalidJob(f"kubeconfig: {files} is not YAML") from None
    context = context or contexts["current-context"]
    own = contexts["contexts"].get_with_name(context)["context"].safe_get("namespace")
    return Api(configuration, namespace or own or "default", files, context)


def _message(response: urllib3.BaseHTTPResponse) -> str:
    try:
        return str(json.loads(response.data)["message"])
    except (ValueError, KeyError, TypeError, urllib3.exceptions.HTTPError):
        return f"status {response.status}"
