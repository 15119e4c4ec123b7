"""The copy of a job's record in the cluster, by which a flow run that is retried on another machine finds the job.

It is a Secret. While an attempt is live its Service owns it, and otherwise a Job of no pods, which ends at once and so
takes the record with it when its TTL is over.
"""

from __future__ import annotations

import base64
import gzip

from prefect_trainer.engines.kubernetes.manifests import owned_by
from prefect_trainer.spec.labels import Label
from prefect_trainer.transports.kubernetes import Api, Object

PART = "record"
_KEY = "record.json.gz"


def store(api: Api, job_id: str, text: str) -> None:
    content = {"data": {_KEY: base64.b64encode(gzip.compress(text.encode())).decode()}}
    if not api.find("PATCH", _path(api, job_id), content):
        metadata = {"name": f"{job_id}-record", "labels": _labels(job_id)}
        api.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, **content})


def load(api: Api, job_id: str) -> str | None:
    found = api.find("GET", _path(api, job_id))
    return gzip.decompress(base64.b64decode(found["data"][_KEY])).decode() if found else None


def tie_to(api: Api, job_id: str, owner: Object) -> None:
    api.find("PATCH", _path(api, job_id), owned_by([owner]))


def keep_for(api: Api, job_id: str, ttl: int) -> None:
    found = api.find("GET", _path(api, job_id))
    if not found or any(owner["kind"] == "Job" for owner in found["metadata"].get("ownerReferences", ())):
        return
    never_run = {"restartPolicy": "Never", "containers": [{"name": "none", "image": "none.invalid/none"}]}
    timer = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"generateName": f"{job_id}-record-", "labels": _labels(job_id)},
        "spec": {"completions": 0, "parallelism": 0, "ttlSecondsAfterFinished": ttl, "template": {"spec": never_run}},
    }
    tie_to(api, job_id, api.create(timer))


def _path(api: Api, job_id: str) -> str:
    return api.path("secrets", f"{job_id}-record")


def _labels(job_id: str) -> dict[str, str]:
    return {Label.JOB: job_id, Label.PART: PART}
