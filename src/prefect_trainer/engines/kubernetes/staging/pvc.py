"""A folder on a Kubernetes PersistentVolumeClaim, `pvc://CLAIM/PATH`, or with no claim one that goes with each pod."""

from __future__ import annotations

import hashlib
import posixpath
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from prefect_trainer._remote.protocol.bundle_layout import CLAIMS
from prefect_trainer.engines.container.staging.mounted import OUTPUT, WORK
from prefect_trainer.engines.kubernetes.api import Api, Object
from prefect_trainer.engines.kubernetes.settings import OBJECT_NAME, KubernetesSettings
from prefect_trainer.engines.kubernetes.staging import pod_files
from prefect_trainer.engines.kubernetes.staging.archive import MAX_LOCAL_INPUTS, ShippedWorkspace
from prefect_trainer.local.home import home
from prefect_trainer.outputs.remote_store import RemoteStore, RunPython
from prefect_trainer.packaging.versions import local_version
from prefect_trainer.spec import job_paths
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.state.places import Place, local_place, store_place
from prefect_trainer.state.records import Record

SCRATCH = "/trainer/scratch"
CACHE_IN_CLAIM = "prefect-trainer-cache"
_ADDRESS = re.compile(r"pvc://([^/]*)/?(.*)")


def is_address(text: str) -> bool:
    return bool(_ADDRESS.fullmatch(text))


def claim_of(address: str) -> str:
    return address.split("/")[2]


def mounted_at(address: str) -> str:
    """Give an address's path in a pod that mounts the entire claim."""
    return posixpath.normpath(f"{CLAIMS}/{address.partition('://')[2]}")


def place(api: Api, settings: KubernetesSettings, output: str | None, default: str) -> Place:
    """Choose where a job's files go. An absolute path starts from the claim's top, and any other from `output_root`."""
    claim = settings.storage_claim
    if named := _ADDRESS.fullmatch(output or ""):
        claim, path = named.groups()
    elif output and job_paths.is_address(output):
        return store_place("output", output, default)
    elif job_paths.is_address(settings.output_root or "") and not (output or "").startswith("/"):
        return store_place(
            "output" if output else "output_root", f"{settings.output_root}/{output or default}", default
        )
    elif claim:
        path = posixpath.join(settings.output_root or "runs", output or default)
    elif settings.output_root:
        raise InvalidJob("output_root: the backend has no `storage_claim` to keep it in. Set one, or write s3://.")
    else:
        return local_place(None, output, default)
    folders = [part for part in path.split("/") if part not in ("", ".")]
    if not claim or not OBJECT_NAME.fullmatch(claim) or not folders or ".." in folders:
        raise InvalidJob(f"output: {output} is not a folder inside a claim; write pvc://CLAIM/PATH")
    # One local folder for each folder in the cluster, so that two jobs from here cannot write to the same.
    cluster = hashlib.sha256(api.server.encode()).hexdigest()[:8]
    root = home("clusters").joinpath(cluster, api.namespace, claim, *folders)
    return Place(output=f"pvc://{claim}/{'/'.join(folders)}", root=root)


class ClaimWorkspace(ShippedWorkspace):
    def __init__(self, record: Record, backends_claim: str | None, in_pod: Callable[[str], RunPython | None]) -> None:
        """Make the workspace. `in_pod` gives the Python of a node, if its pod still runs."""
        super().__init__(record)
        self._in_pod = in_pod
        address = _ADDRESS.fullmatch(record.place.output)
        self._claim = address[1] if address else None
        self._path = address[2] if address else "output"
        self._cache_claim = self._claim or backends_claim
        self.is_kept, self.has_own_disks = bool(self._claim or self.store), not self._claim
        self.goes_with_nodes = self.has_own_disks
        self.output, self.work, self.bundle, self.cache = OUTPUT, WORK, f"{SCRATCH}/node", "/trainer/cache"
        self.read_only = {SCRATCH: "/trainer/read-only/scratch", self.cache: "/trainer/read-only/cache"}

    def fetch(self) -> list[str]:
        if not self._place.sharing.holding_nodes:
            return []
        return pod_files.bring_home(self._record, self._in_pod, bool(self.store))

    def check_inputs(self) -> None:
        super().check_inputs()
        for name, source in self._record.plan.inputs.items():
            if is_address(source) and not OBJECT_NAME.fullmatch(claim_of(source)):
                raise InvalidJob(f"inputs.{name}: {source} is not pvc://CLAIM/PATH")
        if not self._cache_claim and (large := self.large_inputs()):
            raise InvalidJob(
                f"inputs.{large[0]}: with no `storage_claim`, local inputs travel with the code, up to "
                f"{MAX_LOCAL_INPUTS >> 20}Mi in all. Give the backend a claim, or use hf:// or s3://."
            )

    @cached_property
    def uploads(self) -> dict[str, str]:
        """The large local inputs, each with the folder in the cache that is to hold it."""
        paths = {name: Path(self.sources[name]) for name in self.large_inputs()}
        keys = {name: hashlib.sha256(f"{path} {local_version(path)}".encode()) for name, path in paths.items()}
        cache = f"pvc://{self._cache_claim}/{CACHE_IN_CLAIM}/inputs"
        return {name: f"{cache}/local-{key.hexdigest()[:16]}" for name, key in keys.items()}

    def inputs_on_claims(self) -> dict[str, str]:
        sources = self.sources
        uploaded = {name: f"{folder}/whole/{Path(sources[name]).name}" for name, folder in self.uploads.items()}
        return {name: source for name, source in sources.items() if is_address(source)} | uploaded

    def volumes(self) -> dict[str, Object]:
        """Give a pod's volumes, by name. A pod that names a claim twice never starts."""
        claims = {name: {"persistentVolumeClaim": {"claimName": claim}} for claim, name in self._volume_names().items()}
        return {"scratch": {"emptyDir": {}}, "output": {"emptyDir": {}}, **claims}

    def mounts(self) -> list[Object]:
        plan, names = self._record.plan, self._volume_names()
        scratch: Object = {"name": "scratch", "mountPath": SCRATCH}
        cache: Object = {"name": names.get(self._cache_claim or "", "output"), "mountPath": self.cache}
        cache["subPath"] = CACHE_IN_CLAIM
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
        # The entire claim, since a subPath that is absent would be made as an empty folder.
        for claim in sorted(set(map(claim_of, self.inputs_on_claims().values()))):
            mounts.append({"name": names[claim], "mountPath": f"{CLAIMS}/{claim}", "readOnly": True})
        return mounts

    def _volume_names(self) -> dict[str, str]:
        plan, claims = self._record.plan, set(map(claim_of, self.inputs_on_claims().values()))
        claims |= {self._cache_claim} if self._cache_claim and (plan.inputs or plan.requirements) else set()
        names = {claim: f"claim-{number}" for number, claim in enumerate(sorted(claims))}
        return names | ({self._claim: "output"} if self._claim else {})


class ClaimStore(RemoteStore):
    """A `FileStore` on a claim. `helper_pods` gives the Python of a pod that mounts some claims of one cluster."""

    def __init__(self, address: str, helper_pods: Callable[[frozenset[str]], RunPython]) -> None:
        self._helper_pods, self._claims = helper_pods, frozenset([claim_of(address)])
        super().__init__(address, mounted_at(address), lambda *call: helper_pods(self._claims)(*call))

    def _python_that_sees(self, other: RemoteStore) -> RunPython | None:
        if isinstance(other, ClaimStore) and other._helper_pods is self._helper_pods:
            return self._helper_pods(self._claims | other._claims)
        return None
