"""One job as the cluster has it. A look costs the same for 2 nodes as for 200."""

from __future__ import annotations

import time
from dataclasses import dataclass

from prefect_trainer.engines.base import NodeState
from prefect_trainer.engines.kubernetes import states
from prefect_trainer.engines.kubernetes.api import Api, Object
from prefect_trainer.engines.kubernetes.manifests import INDEX, ROLE
from prefect_trainer.spec.labels import Label

EVENTS_FRESH_FOR = 2


@dataclass
class Node:
    state: NodeState
    job: Object
    pod: Object | None


Nodes = dict[tuple[int, str], Node]  # by attempt and name


def selector(job_id: str, part: str) -> str:
    return f"{Label.JOB}={job_id},{Label.PART}={part}"


class View:
    def __init__(self, api: Api, job_id: str, part: str = "node") -> None:
        self._api, self._selector = api, selector(job_id, part)
        self._events_stale_at = 0.0
        self._warnings: dict[str, str] = {}
        self._first_pods: dict[tuple[str, int], str] = {}
        self.last: Nodes = {}

    def look(self) -> Nodes:
        # Jobs first: what they say of ended pods is then never newer than the pods.
        jobs = self._api.items("jobs", labelSelector=self._selector)
        pods = self._api.items("pods", labelSelector=self._selector) if jobs else []
        nodes = self._join(jobs, pods)
        if time.monotonic() >= self._events_stale_at and any(n.state.phase == "starting" for n in nodes.values()):
            self._read_warnings()
            nodes = self._join(jobs, pods)
        self.last = nodes
        return nodes

    def _read_warnings(self) -> None:
        events = self._api.items("events", fieldSelector="type=Warning")
        events.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
        # "Error: ErrImagePull" and its like only repeat the pod's status, and would hide the event with the cause.
        telling = (event for event in events if not event.get("message", "").startswith("Error: "))
        self._warnings = {event["involvedObject"].get("uid"): event.get("message", "") for event in telling}
        self._events_stale_at = time.monotonic() + EVENTS_FRESH_FOR

    def _join(self, jobs: list[Object], pods: list[Object]) -> Nodes:
        by_place: dict[tuple[str, int], Object] = {}
        for each in sorted(pods, key=lambda each: each["metadata"]["creationTimestamp"]):
            facts = each["metadata"]
            for owner in facts.get("ownerReferences", ()):
                place = (owner["uid"], int(facts["annotations"][INDEX]))
                # A Job that is suspended and resumed makes new pods, which are no part of the gang that we follow.
                if self._first_pods.setdefault(place, facts["uid"]) == facts["uid"]:
                    by_place[place] = each
        nodes, now = {}, time.time()
        for job in jobs:
            uid, labels = job["metadata"]["uid"], job["metadata"]["labels"]
            for index in range(job["spec"]["completions"]):
                state = None
                if pod := by_place.get((uid, index)):
                    state = states.of_pod(pod, self._warnings.get(pod["metadata"]["uid"], ""), now)
                elif (uid, index) not in self._first_pods:
                    state = states.of_podless(job, index, self._warnings.get(uid, ""))
                if state:
                    nodes[int(labels[Label.ATTEMPT]), f"{labels[ROLE]}-{index}"] = Node(state, job, pod)
        return nodes
