"""Running a program in a node's pod, and stopping a pod without losing the files that only it has."""

from __future__ import annotations

import io

from prefect_trainer.engines.common.exec_commands import exec_client_argv, python_in_node
from prefect_trainer.engines.kubernetes import manifests, pod_commands
from prefect_trainer.engines.kubernetes.api import Api, Object, Refused
from prefect_trainer.engines.kubernetes.view import Node
from prefect_trainer.local.console import Console
from prefect_trainer.local.debug import ignoring
from prefect_trainer.spec.errors import EngineError


def run_python(api: Api, pod: Object, arguments: list[str], console: Console) -> int:
    container = next(each for each in pod["spec"]["containers"] if each["name"] == manifests.CONTAINER)
    argv = [*python_in_node("python3" if "command" in container else None), *arguments]
    return pod_commands.execute(api, pod["metadata"]["name"], manifests.CONTAINER, argv, console)


def may_run_programs(api: Api) -> bool:
    right = {"namespace": api.namespace, "resource": "pods", "subresource": "exec", "verb": "get"}
    review = {"kind": "SelfSubjectAccessReview", "spec": {"resourceAttributes": right}}
    return bool(api.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)["status"]["allowed"])


def holds_files(api: Api, node: Node) -> bool:
    """Whether a node's ranks have ended, and it runs only until its files are fetched. Its last frame says so."""
    with ignoring(Refused):
        if pod := _running_with_own_disk(node):
            path = api.path("pods", f"{pod['metadata']['name']}/log")
            last = b"".join(api.stream(path, container=manifests.CONTAINER, tailLines="1"))
            return last.endswith(b'"holds_files":true}\n')
    return False


def signal_agent(api: Api, node: Node, name: str) -> bool:
    """Send a signal to a node's agent, and return whether it arrived.

    It is sent only to a pod with its own disk, which the cluster's ways to stop it would end.
    """
    with ignoring(EngineError):
        if pod := _running_with_own_disk(node):
            return not run_python(
                api, pod, exec_client_argv(["signal", name])[1:], Console(None, io.BytesIO(), io.BytesIO())
            )
    return False


def _running_with_own_disk(node: Node) -> Object | None:
    if not node.pod or node.state.phase != "running" or node.state.is_unreachable:
        return None
    return node.pod if {"name": "output", "emptyDir": {}} in node.pod["spec"]["volumes"] else None
