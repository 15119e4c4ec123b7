"""One pod for each node."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from prefect_trainer.engines.base import Engine, Launch, NodeState
from prefect_trainer.engines.kubernetes import archive, checks, manifests, records, states, storage
from prefect_trainer.engines.kubernetes.view import View, selector
from prefect_trainer.local.home import home
from prefect_trainer.local.waiting import Progress, in_parallel
from prefect_trainer.node import pod_entry
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.kubernetes import KubernetesSettings
from prefect_trainer.spec.labels import Label
from prefect_trainer.spec.mounts import parse_mount
from prefect_trainer.spec.units import seconds
from prefect_trainer.transports.kubernetes import Api, Object, Refused

TIME_TO_GO = 60  # for killed pods, before their machine is taken to be lost
_NOT_OVER = "status.phase!=Succeeded,status.phase!=Failed"


class KubernetesEngine(Engine):
    name = "kubernetes"
    settings: KubernetesSettings

    def __init__(self, api: Api, settings: KubernetesSettings) -> None:
        found = {"kubeconfig": api.kubeconfig, "context": api.context, "namespace": api.namespace}
        mounts = [parse_mount(text).anchored().text() for text in settings.mounts]
        self.api, self.settings = api, settings.model_copy(update={**found, "mounts": mounts})
        self._views: dict[str, View] = {}

    def place_output(self, output: str | None, default: str) -> tuple[str, Path]:
        place = storage.place(self.settings, output, default)
        if place is None:
            return super().place_output(None, default)
        # One local folder for each folder in the cluster, so that two jobs from here cannot write to the same.
        cluster = hashlib.sha256(self.api.server.encode()).hexdigest()[:8]
        return "pvc://{}/{}".format(*place), home("clusters").joinpath(cluster, self.api.namespace, *place)

    def check(self, plan: Plan) -> list[str]:
        checks.check(self.settings, plan)
        trial = Launch(plan, 0, plan.job.labels | {Label.JOB: plan.id})
        for group in plan.groups:
            try:
                accepted = self.api.create(manifests.job(self.settings, trial, group, 1), dryRun="All")
            except Refused as error:
                raise InvalidJob(f"{self._at_fault(error)}: {error}") from None
            if "backoffLimitPerIndex" not in accepted["spec"]:
                raise InvalidJob(f"backend: the cluster at {self.api.server} is older than Kubernetes 1.29")
        if storage.is_kept(plan):
            return []
        return ["The backend has no `storage_claim`, so the job's files are not kept, nor shared among its nodes."]

    def render(self, launch: Launch) -> list[dict[str, Any]]:
        """Large code takes more Secrets than the one shown."""
        timeout = launch.plan.job.timeout
        launch.time_left = seconds(timeout) if timeout else None
        secrets = manifests.secrets(launch, [b""], b"")
        for secret in secrets:
            secret["stringData"] = dict.fromkeys(secret.pop("data"), "***")
        jobs = [manifests.job(self.settings, launch, group, 1) for group in launch.plan.groups]
        where = {"metadata": {"namespace": self.api.namespace}}
        # By way of JSON, so that no two parts are one object, which YAML would write as an alias.
        return [
            json.loads(json.dumps(manifests.merged(o, where))) for o in (manifests.service(launch), *secrets, *jobs)
        ]

    def provision(self, launch: Launch, progress: Progress) -> None:
        """Each pod gets its own image, packages and inputs."""

    def start(self, launch: Launch, progress: Progress) -> None:
        plan = launch.plan
        service = self.api.create(manifests.service(launch))
        launched_at = None if self.settings.queue else states.moment(service["metadata"]["creationTimestamp"])
        parts = archive.parts(plan, self.settings.env | launch.env(plan.groups[0]), launched_at)

        def create(secret: Object) -> None:
            progress.check()
            self.api.create(manifests.merged(secret, manifests.owned_by([service])))

        in_parallel(create, manifests.secrets(launch, parts, Path(pod_entry.__file__).read_bytes()))
        jobs = in_parallel(self.api.create, [manifests.job(self.settings, launch, g, len(parts)) for g in plan.groups])
        self.api.call("PATCH", self.api.path("services", service["metadata"]["name"]), manifests.owned_by(jobs))
        records.tie_to(self.api, plan.id, service)
        self._view(plan.id).forget()

    def nodes(self, job_id: str, attempt: int | None = None) -> dict[str, NodeState]:
        found = self._view(job_id).nodes()
        return {name: node.state for (number, name), node in found.items() if attempt in (None, number)}

    def follow(self, job_id: str, attempt: int, node: str, since: float | None) -> Iterator[bytes]:
        found = self._view(job_id).nodes().get((attempt, node))
        if not found or not found.pod or not states.has_output(found.pod):
            return
        query = {"container": manifests.CONTAINER, "follow": "true"}
        if since:
            query["sinceTime"] = f"{datetime.fromtimestamp(since, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
        try:
            yield from self.api.stream(self.api.path("pods", f"{found.pod['metadata']['name']}/log"), **query)
        except Refused as error:
            if error.status not in (400, 404):  # the pod, or its container, is gone
                raise

    def ask_to_stop(self, job_id: str) -> None:
        """A pod past its deadline gets a SIGTERM and its grace period. Unlike a deleted one, it keeps its output."""
        pods = [node.pod for node in self._view(job_id).nodes().values() if node.pod and node.state.phase == "running"]
        names = [pod["metadata"]["name"] for pod in pods if pod["spec"].get("activeDeadlineSeconds") != 1]
        overdue = {"spec": {"activeDeadlineSeconds": 1}}
        in_parallel(lambda name: self.api.find("PATCH", self.api.path("pods", name), overdue), names)

    def kill(self, job_id: str) -> None:
        view = self._view(job_id)
        view.forget()
        # These would go on to make pods.
        for name in {node.job["metadata"]["name"] for node in view.nodes().values() if not node.pod}:
            self.api.find("DELETE", self.api.path("jobs", name), propagationPolicy="Background")
        self.api.delete_all("pods", selector(job_id, "node"), fieldSelector=_NOT_OVER, gracePeriodSeconds="1")
        view.forget()

    def remove_nodes(self, job_id: str) -> None:
        self.remove(job_id)

    def remove(self, job_id: str, *, keep_nodes: bool = False, keep_output: bool = False) -> None:
        with suppress(Refused):  # a quota on Jobs may leave no room for its timer; the nodes must go all the same
            records.keep_for(self.api, job_id, manifests.ttl(self.settings))
        if not keep_nodes:
            self.api.delete_all("jobs", selector(job_id, "node"))
            self._remove_pods(selector(job_id, "node"))
        self.api.delete_all("secrets", selector(job_id, "files"))
        self.api.delete_all("services", selector(job_id, "network"))
        self._views.pop(job_id, None)

    def jobs(self) -> dict[str, dict[str, str]]:
        ours = f"{Label.JOB},{Label.PART} in (node,network)"
        found = [item["metadata"] for kind in ("services", "jobs") for item in self.api.items(kind, labelSelector=ours)]
        return {
            facts["labels"][Label.JOB]: json.loads(facts["annotations"][manifests.ALL_LABELS])
            for facts in found
            if manifests.ALL_LABELS in facts.get("annotations", ())
        }

    def store_record(self, job_id: str, text: str) -> None:
        if json.loads(text)["origin"]:  # only a flow run ever looks for it
            records.store(self.api, job_id, text)

    def stored_record(self, job_id: str) -> str | None:
        return records.load(self.api, job_id)

    def _view(self, job_id: str) -> View:
        return self._views.setdefault(job_id, View(self.api, job_id))

    def _remove_pods(self, pods: str) -> None:
        """Returns when none runs, so that the next attempt is alone in the output folder."""
        began = time.monotonic()
        while found := self.api.items("pods", labelSelector=pods):
            # A grace period of 0 drops the pod from the API without waiting for its containers.
            lost = time.monotonic() - began > TIME_TO_GO
            if lost or any(pod["metadata"].get("deletionGracePeriodSeconds", 2) > 1 for pod in found):
                self.api.delete_all("pods", pods, gracePeriodSeconds="0" if lost else "1")
            if lost or all(states.is_over(pod) or "nodeName" not in pod["spec"] for pod in found):
                return
            time.sleep(0.2)

    def _at_fault(self, error: Refused) -> str:
        if error.status == 404:
            return "namespace"
        return "pod_patch" if self.settings.pod_patch and error.status in (400, 422) else "backend"
