"""A folder on a Kubernetes PersistentVolumeClaim, `pvc://CLAIM/PATH`, or with no claim one that goes with each pod."""

from __future__ import annotations

import hashlib
import posixpath
import re

from prefect_trainer.local.home import home
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.kubernetes import OBJECT_NAME, KubernetesSettings
from prefect_trainer.storage.archive import ShippedWorkspace
from prefect_trainer.storage.mounted import OUTPUT, WORK
from prefect_trainer.storage.places import Place, local_place
from prefect_trainer.storage.records import Record
from prefect_trainer.transports.kubernetes import Api, Object

SCRATCH = "/trainer/scratch"
CACHE_IN_CLAIM = "prefect-trainer-cache"
_ADDRESS = re.compile(r"pvc://([^/]*)/?(.*)")


def place(api: Api, settings: KubernetesSettings, output: str | None, default: str) -> Place:
    """An absolute path starts from the claim's top, and any other from `output_root`."""
    claim = settings.storage_claim
    if named := _ADDRESS.fullmatch(output or ""):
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
        return local_place(None, None, default)
    folders = [part for part in path.split("/") if part not in ("", ".")]
    if not claim or not OBJECT_NAME.fullmatch(claim) or not folders or ".." in folders:
        raise InvalidJob(f"output: {output} is not a folder inside a claim; write pvc://CLAIM/PATH")
    # One local folder for each folder in the cluster, so that two jobs from here cannot write to the same.
    cluster = hashlib.sha256(api.server.encode()).hexdigest()[:8]
    root = home("clusters").joinpath(cluster, api.namespace, claim, *folders)
    return Place(output=f"pvc://{claim}/{'/'.join(folders)}", root=root)


class ClaimWorkspace(ShippedWorkspace):
    def __init__(self, record: Record) -> None:
        super().__init__(record)
        address = _ADDRESS.fullmatch(record.place.output)
        self._claim = address[1] if address else None
        self._path = address[2] if address else "output"
        self.is_kept = bool(self._claim)
        self.output, self.work, self.bundle, self.cache = OUTPUT, WORK, f"{SCRATCH}/node", "/trainer/cache"
        self.read_only = {SCRATCH: "/trainer/read-only/scratch", self.cache: "/trainer/read-only/cache"}

    def volumes(self) -> dict[str, Object]:
        """A pod's volumes, by name."""
        output = {"persistentVolumeClaim": {"claimName": self._claim}} if self._claim else {"emptyDir": {}}
        return {"scratch": {"emptyDir": {}}, "output": output}

    def mounts(self) -> list[Object]:
        plan = self._record.plan
        scratch: Object = {"name": "scratch", "mountPath": SCRATCH}
        cache: Object = {"name": "output", "mountPath": self.cache, "subPath": CACHE_IN_CLAIM}
        mounts = [
            scratch,
            {"name": "output", "mountPath": OUTPUT, "subPath": self._path},
            {"name": "output", "mountPath": WORK, "subPath": f"{self._path}/work"},
        ]
        if plan.inputs or plan.requirements:
            mounts.append(cache)
        if plan.inputs:
            mounts += [
                each | {"mountPath": self.read_only[each["mountPath"]], "readOnly": True} for each in (scratch, cache)
            ]
        return mounts
