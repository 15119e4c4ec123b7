"""What a cluster must refuse before anything starts."""

from __future__ import annotations

import re
from pathlib import PurePosixPath

from prefect_trainer.engines.kubernetes import archive, storage
from prefect_trainer.node import fetch
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.kubernetes import OBJECT_NAME, KubernetesSettings, label_fault
from prefect_trainer.spec.mounts import Mount


def check(settings: KubernetesSettings, plan: Plan) -> None:
    mounts = plan.mounts_over(settings.mounts)
    for group in plan.groups:
        _check_group(settings, group, mounts)
    for mount in mounts:
        _check_mount(settings, mount)
    for key, value in plan.job.labels.items():
        if fault := label_fault(key, value):
            raise InvalidJob(f"labels: {fault}")
    _check_inputs(plan)


def _check_inputs(plan: Plan) -> None:
    for name, source in plan.inputs.items():
        if "://" in source and (fault := fetch.malformed(source)):
            raise InvalidJob(f"inputs.{name}: {fault}")
    size = 0
    for name, root in archive.local_inputs(plan).items():
        for path in archive.tree(root):
            if (size := size + path.stat().st_size) > archive.MAX_LOCAL_INPUTS:
                raise InvalidJob(
                    f"inputs.{name}: local inputs travel with the code, up to {archive.MAX_LOCAL_INPUTS >> 20}Mi in "
                    "all. Use hf:// or s3://, or put the files on a claim and name it in `mounts`."
                )


def _check_group(settings: KubernetesSettings, group: Group, mounts: list[Mount]) -> None:
    gpus = group.resources.gpus
    if not group.image:
        raise InvalidJob("image: neither the job nor its runtime names one")
    if not re.fullmatch(r"\w[\w.:@/-]*", group.image, re.ASCII):
        raise InvalidJob(f"image: {group.image!r} is not the name of an image")
    if not isinstance(gpus, int):
        raise InvalidJob(f"resources.gpus: Kubernetes chooses the GPUs itself, so give a count instead of {gpus!r}")
    if gpus and settings.machines == "cpu":
        raise InvalidJob("resources.gpus: the backend's `machines` is `cpu`, and those have none")
    if group.resources.shm and any(mount.dst == "/dev/shm" for mount in mounts):
        raise InvalidJob("resources.shm: `mounts` has its own /dev/shm; keep one")


def _check_mount(settings: KubernetesSettings, mount: Mount) -> None:
    if mount.type == "volume":
        raise InvalidJob(f"mounts: Kubernetes has no named volumes. Write type=claim,src={mount.src},dst={mount.dst}")
    if mount.type == "device" and not (settings.privileged and mount.src.startswith("/")):
        raise InvalidJob(f"mounts: a pod can open the device {mount.src} only by its path, and with `privileged`")
    if mount.relabel:
        raise InvalidJob("mounts: Kubernetes does not relabel a host path. Set seLinuxOptions in `pod_patch`.")
    if mount.type in ("claim", "configmap", "secret") and not OBJECT_NAME.fullmatch(mount.src):
        raise InvalidJob(f"mounts: {mount.src!r} is not the name of a {mount.type}")
    if mount.dst == storage.WORK or PurePosixPath(mount.dst).is_relative_to("/trainer"):
        raise InvalidJob(f"mounts: {mount.dst} is where the job's own files are. Choose another destination.")
