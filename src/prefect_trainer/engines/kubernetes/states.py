"""Pure functions that derive a node's state from what the cluster says of a pod or a Job."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import datetime

from prefect_trainer.engines.base import NodeState
from prefect_trainer.engines.kubernetes.api import Object
from prefect_trainer.engines.kubernetes.manifests import CONTAINER, QUEUE

OVERDUE = 60  # past the time when a deleted pod had to be gone
_PULL_FAILED = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
# The cluster tries everything again. These are the causes that no wait will mend; on any other we wait.
_LASTING_PULL = re.compile(
    r"not found|manifest unknown|name unknown|does not exist|denied|unauthorized|authentication required|forbidden"
    r"|no basic auth|invalid reference|parse image|no match for platform|no matching manifest|pull policy of Never"
    r"|no such host|x509: |HTTP response to HTTPS client|not look like a TLS",
    re.IGNORECASE,
)
_PASSING_PULL = re.compile(r"timeout|timed out|reset by peer|\bEOF\b|toomanyrequests|QPS|\b(429|50[0234]) ", re.I)
_LASTING_CONFIG = re.compile(r"not found|couldn't find key|runAsNonRoot|non-root policy|read-only file system")
_LASTING_REFUSAL = re.compile(r"denied the request|denied request|is forbidden: |is invalid: ")
_PASSING_REFUSAL = re.compile(
    r"exceeded quota|status unknown for quota|not yet ready|Operation cannot be fulfilled|timed out"
)
_ABSENT = re.compile(r'(persistentvolumeclaim|configmap|secret) "[^"]+" not found|hostPath type check failed')


def moment(stamp: str) -> float:
    return datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp()


def container(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", ())
    return next((status for status in statuses if status["name"] == CONTAINER), {"state": {}})


def has_output(pod: Object) -> bool:
    return bool(container(pod)["state"].keys() & {"running", "terminated"})


def is_over(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def needs_no_wait(pod: Object) -> bool:
    """Whether a deleted pod has nothing running, or was given up."""
    return is_over(pod) or "nodeName" not in pod["spec"] or pod["metadata"].get("deletionGracePeriodSeconds") == 0


def of_pod(pod: Object, warning: str, now: float) -> NodeState:
    """Derive a node's state from its pod. `warning` is the pod's latest warning event."""
    return replace(_state(pod, warning, now), host=pod["spec"].get("nodeName"), is_unreachable=is_unreachable(pod))


def is_unreachable(pod: Object) -> bool:
    """Whether the cluster has lost contact with a pod's machine.

    When a machine stops reporting, the cluster calls its pods not ready, and leaves the rest of their status.
    """
    conditions = {each["type"]: each for each in pod["status"].get("conditions", ())}
    ready, containers = conditions.get("Ready", {}), conditions.get("ContainersReady", {})
    is_gated = ready.get("reason") == "ReadinessGatesNotReady"
    return ready.get("status") == "False" and containers.get("status") == "True" and not is_gated and not is_over(pod)


def _state(pod: Object, warning: str, now: float) -> NodeState:
    status, state = pod["status"], container(pod)["state"]
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    disruption = conditions.get("DisruptionTarget", {})
    deleted = pod["metadata"].get("deletionTimestamp")
    outside = _explanation(disruption if disruption.get("status") == "True" else status)
    outside = outside or ("its pod was deleted" if deleted else "")
    if ended := state.get("terminated"):
        if ended.get("reason") in ("StartError", "ContainerCannotRun"):
            reason = _explanation(ended)
            if "python3" in reason:
                reason += ". The image needs python3, 3.9 or newer, on its PATH."
            return NodeState("broken", reason=reason)
        return NodeState("exited", None if outside else ended["exitCode"], ended.get("reason") == "OOMKilled", outside)
    if is_over(pod):
        return NodeState("exited", reason=outside)
    if deleted and now > moment(deleted) + OVERDUE:
        return NodeState("exited", reason=f"its machine does not answer ({outside})")
    if "running" in state:
        return NodeState("running")
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("reason") == "SchedulingGated":
        return NodeState("queued", reason="its pods are held by a scheduling gate")
    if scheduled.get("status") == "False":
        reason = str(scheduled.get("message", "")).partition(" preemption:")[0]
        return NodeState("broken" if _ABSENT.search(reason) else "starting", reason=f"no machine fits: {reason}")
    return _waiting(pod, state.get("waiting", {}), warning)


def of_podless(job: Object, index: int, warning: str) -> NodeState | None:
    """Derive the state of a node that has no pod, or None if its pod is gone.

    `warning` is the Job's latest warning event.
    """
    status = job.get("status", {})
    over = any(each["status"] == "True" and each["type"] != "Suspended" for each in status.get("conditions", ()))
    if over or any(_among(index, status.get(key) or "") for key in ("failedIndexes", "completedIndexes")):
        return None
    if job["spec"].get("suspend"):
        queue = job["metadata"]["labels"].get(QUEUE)
        return NodeState("queued", reason=f"admission by the queue {queue}" if queue else "its Job is suspended")
    # Pod names differ, and would make a new reason of each refusal.
    reason = re.sub(r'.*pods "[^"]*" is forbidden: ', "", warning)
    refused = _LASTING_REFUSAL.search(warning) and not _PASSING_REFUSAL.search(warning)
    return NodeState("broken" if refused else "starting", reason=reason)


def _waiting(pod: Object, waiting: Object, warning: str) -> NodeState:
    reason = waiting.get("reason")
    if reason in _PULL_FAILED:
        cause = waiting.get("message", "") if reason != "ImagePullBackOff" else warning
        image = container(pod).get("image")
        is_lasting = reason in _PULL_FAILED[2:] or (_LASTING_PULL.search(cause) and not _PASSING_PULL.search(cause))
        if not is_lasting:
            return NodeState("starting", reason=f"the image {image} is not pulled yet: {cause or reason}")
        return NodeState("broken", reason=f"image: {image} could not be had: {cause}. Check it, and `pull_secrets`.")
    if reason == "CreateContainerConfigError" and _LASTING_CONFIG.search(waiting.get("message", "")):
        return NodeState("broken", reason=_explanation(waiting))
    if _ABSENT.search(warning):
        return NodeState("broken", reason=warning)
    return NodeState("starting", reason=_explanation(waiting) if waiting.get("message") else warning)


def _explanation(facts: Object) -> str:
    return ": ".join(filter(None, (facts.get("reason"), facts.get("message"))))


def _among(index: int, ranges: str) -> bool:
    """Whether an index is in `ranges`, which is like `1,3-5`."""
    ends = (part.split("-") for part in ranges.split(",") if part)
    return any(int(pair[0]) <= index <= int(pair[-1]) for pair in ends)


def is_ready(machine: Object) -> bool:
    conditions = {each["type"]: each["status"] for each in machine["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and not machine["spec"].get("unschedulable")
