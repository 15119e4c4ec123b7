"""Where a job's files are in the cluster, and the volumes that bring them into a pod."""

from __future__ import annotations

import os
import posixpath
import re

from prefect_trainer.node import pod_order
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.kubernetes import OBJECT_NAME, KubernetesSettings
from prefect_trainer.spec.mounts import Mount
from prefect_trainer.transports.kubernetes import Object

OUTPUT = "/trainer/output"
WORK = "/workspace"
CACHE_IN_CLAIM = "prefect-trainer-cache"


def place(settings: KubernetesSettings, output: str | None, default: str) -> tuple[str, str] | None:
    """The claim and the folder in it. An absolute path starts from the claim's top, and any other from the root."""
    claim = settings.storage_claim
    if named := re.fullmatch(r"pvc://([^/]*)(.*)", output or ""):
        claim, path = named.groups()
    elif output and "://" in output:
        raise InvalidJob(f"output: {output} is not a path or pvc://CLAIM/PATH")
    elif claim:
        path = posixpath.join(settings.output_root or "runs", output or default)
    elif output or settings.output_root:
        field = "output" if output else "output_root"
        raise InvalidJob(
            f"{field}: the backend has no `storage_claim` to keep it in. Set one, or write pvc://CLAIM/PATH."
        )
    else:
        return None
    folders = [part for part in path.split("/") if part not in ("", ".")]
    if not claim or not OBJECT_NAME.fullmatch(claim) or not folders or ".." in folders:
        raise InvalidJob(f"output: {output} is not a folder inside a claim; write pvc://CLAIM/PATH")
    return claim, "/".join(folders)


def is_kept(plan: Plan) -> bool:
    return plan.output.startswith("pvc://")


def volumes(
    settings: KubernetesSettings, plan: Plan, group: Group, secrets: list[str]
) -> tuple[list[Object], list[Object]]:
    """The pod's volumes, and the container's mounts."""
    claim, _, path = plan.output.removeprefix("pvc://").partition("/") if is_kept(plan) else ("", "", "output")
    shm = {"sizeLimit": group.resources.shm} if group.resources.shm else {}
    sources: dict[str, Object] = {
        "shipped": {"projected": {"sources": [{"secret": {"name": name}} for name in secrets]}},
        "scratch": {"emptyDir": {}},
        "output": {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}},
    }
    mounts: list[Object] = [
        {"name": "shipped", "mountPath": pod_order.SHIPPED, "readOnly": True},
        {"name": "scratch", "mountPath": pod_order.SCRATCH},
        {"name": "output", "mountPath": OUTPUT, "subPath": path},
        {"name": "output", "mountPath": WORK, "subPath": f"{path}/work"},
    ]
    if plan.inputs or plan.requirements:
        mounts.append({"name": "output", "mountPath": pod_order.CACHE, "subPath": CACHE_IN_CLAIM})
    if plan.inputs:
        mounts += [
            mount | {"mountPath": mount["mountPath"].replace("/trainer", pod_order.READ_ONLY), "readOnly": True}
            for mount in mounts
            if mount["mountPath"] in (pod_order.SCRATCH, pod_order.CACHE)
        ]
    theirs = plan.mounts_over(settings.mounts)
    if all(mount.dst != "/dev/shm" for mount in theirs):
        sources["shm"] = {"emptyDir": {"medium": "Memory", **shm}}
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    for number, mount in enumerate(theirs):
        source = _source(mount)
        # A pod that names one claim in two volumes never starts.
        same = (name for name, other in sources.items() if other == source and mount.type == "claim")
        name = next(same, f"mount-{number}")
        sources[name] = source
        mounts.append({"name": name, "mountPath": mount.dst, "readOnly": mount.readonly})
    return [{"name": name, **source} for name, source in sources.items()], mounts


def _source(mount: Mount) -> Object:
    if mount.type == "claim":
        return {"persistentVolumeClaim": {"claimName": mount.src}}
    if mount.type == "configmap":
        return {"configMap": {"name": mount.src}}
    if mount.type == "secret":
        return {"secret": {"secretName": mount.src}}
    if mount.type == "tmpfs":
        return {"emptyDir": {"medium": "Memory"} | ({"sizeLimit": str(mount.size)} if mount.size else {})}
    if mount.type == "device":
        return {"hostPath": {"path": mount.src}}
    # With no type, a path that is absent would be made as an empty folder.
    return {"hostPath": {"path": mount.src, "type": "File" if os.path.isfile(mount.src) else "Directory"}}
