"""Keeping a folder of a claim to one job at a time. All who can mount the claim have their objects in its namespace."""

from __future__ import annotations

import time

from prefect_trainer._remote.store import lease
from prefect_trainer.engines.kubernetes import manifests, records, states
from prefect_trainer.engines.kubernetes.api import Api, Object
from prefect_trainer.engines.kubernetes.manifests import PodLaunch
from prefect_trainer.engines.kubernetes.staging import pvc
from prefect_trainer.engines.kubernetes.view import View
from prefect_trainer.spec.labels import Label

TIME_TO_SUBMIT = 60


def objection(api: Api, launch: PodLaunch) -> str | None:
    """Say why the job may not have its folder, if another runs there or soon will."""
    output = launch.labels[Label.OUTPUT]
    if not launch.plan.job.output or not pvc.is_address(output):  # a default output is one job's alone
        return None
    same = f"{manifests.OUTPUT_ID}={manifests.output_id(output)},{Label.JOB}!={launch.plan.id}"
    found = (item["metadata"] for kind in ("services", "jobs") for item in api.items(kind, labelSelector=same))
    rival = next((facts["labels"][Label.JOB] for facts in found if _is_live(api, facts)), None)
    return rival and lease.IN_USE.format(output=output, job=rival)


def _is_live(api: Api, facts: Object) -> bool:
    job = facts["labels"][Label.JOB]
    if facts.get("deletionTimestamp"):
        return False
    if facts["labels"][Label.PART] == records.PART:  # it may be between two attempts
        stored = records.load(api, job)
        return bool(stored and stored.retry_at and time.time() < stored.retry_at + TIME_TO_SUBMIT)
    if nodes := View(api, job).look().values():
        return not all(node.state.is_over for node in nodes)
    return time.time() < states.moment(facts["creationTimestamp"]) + TIME_TO_SUBMIT
