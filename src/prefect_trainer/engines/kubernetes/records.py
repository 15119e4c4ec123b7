"""The copy of a job's record in the cluster, for colleagues and for a flow run that is retried on another machine.

It is a Secret. While an attempt is live its Service owns it, and otherwise a Job of no pods, which ends at once and so
takes the record with it when its TTL is over. A colleague's stop is an annotation on it.
"""

import base64
import gzip
import zlib

from prefect_trainer.engines.kubernetes.api import Api, Object
from prefect_trainer.engines.kubernetes.manifests import OUTPUT_ID, merged, output_id, owned_by
from prefect_trainer.local.debug import ignoring
from prefect_trainer.spec.errors import DamagedRecord
from prefect_trainer.spec.labels import Label
from prefect_trainer.state.records import Record, parse

PART = "record"
LARGEST = 1_000_000
_KEY = "record.json.gz"
_CANCELLED_BY = "prefect-trainer.cancelled-by"


def store(api: Api, record: Record) -> str | None:
    """Store a copy of the record in its Secret. Return a warning if parts had to be left out to make it fit."""
    data, warning = gzip.compress(record.shared_text().encode()), None
    if len(data) > LARGEST:
        warning = (
            "The job's record is over the 1 MiB that a Secret holds, so its copy in the cluster lacks return values, "
            "metrics and tracebacks. Only this machine has them."
        )
        data = gzip.compress(_slimmed(record, warning).shared_text().encode())
    metadata = {"labels": {OUTPUT_ID: output_id(record.place.output)}}
    _put(api, record.id, {"metadata": metadata, "data": {_KEY: base64.b64encode(data).decode()}})
    return warning


def load(api: Api, job_id: str) -> Record | None:
    found = api.find("GET", _path(api, job_id)) or {}
    with ignoring(KeyError, OSError, EOFError, zlib.error, DamagedRecord):  # it holds none, or a damaged one
        return parse(gzip.decompress(base64.b64decode(found["data"][_KEY])), job_id)
    return None


def mark_cancelled(api: Api, job_id: str, person: str) -> None:
    _put(api, job_id, {"metadata": {"annotations": {_CANCELLED_BY: person}}})


def unmark(api: Api, job_id: str) -> None:
    api.find("PATCH", _path(api, job_id), {"metadata": {"annotations": {_CANCELLED_BY: None}}})


def cancelled_by(api: Api, job_id: str) -> str | None:
    found = api.find("GET", _path(api, job_id))
    return found["metadata"].get("annotations", {}).get(_CANCELLED_BY) if found else None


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
        "metadata": {"generateName": f"{job_id}-record-", "labels": found["metadata"]["labels"]},
        "spec": {"completions": 0, "parallelism": 0, "ttlSecondsAfterFinished": ttl, "template": {"spec": never_run}},
    }
    tie_to(api, job_id, api.create(timer))


def _put(api: Api, job_id: str, patch: Object) -> None:
    if not api.find("PATCH", _path(api, job_id), patch):
        metadata = {"name": f"{job_id}-record", "labels": _labels(job_id)}
        api.create(merged({"apiVersion": "v1", "kind": "Secret", "metadata": metadata}, patch))


def _slimmed(record: Record, warning: str) -> Record:
    slim = record.model_copy(deep=True)
    slim.values, slim.watch.metrics = [], {}
    slim.warn(warning)
    for failure in filter(None, (attempt.failure for attempt in slim.attempts)):
        failure.traceback, failure.last_lines = None, []
    for report in filter(None, (node.end.exit_report for node in slim.watch.nodes.values() if node.end)):
        report.values, report.metrics, report.faults = [], {}, []
    return slim


def _path(api: Api, job_id: str) -> str:
    return api.path("secrets", f"{job_id}-record")


def _labels(job_id: str) -> dict[str, str]:
    return {Label.JOB: job_id, Label.PART: PART}
