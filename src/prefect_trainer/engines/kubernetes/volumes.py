"""The volumes of a pod: the workspace's, the job's archive, shared memory, and the job's own mounts."""

from __future__ import annotations

from prefect_trainer.engines.kubernetes.api import Object
from prefect_trainer.engines.kubernetes.staging.pvc import ClaimWorkspace
from prefect_trainer.planning.plan import Group
from prefect_trainer.spec.mounts import Mount

SHIPPED = "/trainer/shipped"


def volumes(
    workspace: ClaimWorkspace, group: Group, secrets: list[str], theirs: list[Mount], host_files: set[str]
) -> tuple[list[Object], list[Object]]:
    """Give the pod's volumes, and the container's mounts. `secrets` hold the archive."""
    sources = {
        "shipped": {"projected": {"sources": [{"secret": {"name": name}} for name in secrets]}},
        **workspace.volumes(),
    }
    mounts = [{"name": "shipped", "mountPath": SHIPPED, "readOnly": True}, *workspace.mounts()]
    if all(mount.dst != "/dev/shm" for mount in theirs):
        sources["shm"] = _in_memory(group.resources.shm)
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    for number, mount in enumerate(theirs):
        source = _source(mount, host_files)
        # A pod that names one claim in two volumes never starts.
        same = (name for name, other in sources.items() if other == source and mount.type == "claim")
        name = next(same, f"mount-{number}")
        sources[name] = source
        mounts.append({"name": name, "mountPath": mount.dst, "readOnly": mount.readonly})
        mounts[-1] |= {"subPath": mount.subpath} if mount.subpath else {}
    return [{"name": name, **source} for name, source in sources.items()], mounts


def _in_memory(limit: str | int | None) -> Object:
    return {"emptyDir": {"medium": "Memory"} | ({"sizeLimit": str(limit)} if limit else {})}


def _source(mount: Mount, host_files: set[str]) -> Object:
    if mount.type == "claim":
        return {"persistentVolumeClaim": {"claimName": mount.src}}
    if mount.type == "configmap":
        return {"configMap": {"name": mount.src}}
    if mount.type == "secret":
        return {"secret": {"secretName": mount.src}}
    if mount.type == "tmpfs":
        return _in_memory(mount.size)
    if mount.type == "device":
        return {"hostPath": {"path": mount.src}}
    # With no type, a path that is absent would be made as an empty folder.
    return {"hostPath": {"path": mount.src, "type": "File" if mount.src in host_files else "Directory"}}
