"""What a cluster must refuse before anything starts."""

from __future__ import annotations

import re
from pathlib import PurePosixPath

from prefect_trainer.engines.container.staging.mounted import WORK
from prefect_trainer.engines.kubernetes.settings import OBJECT_NAME, KubernetesSettings, label_fault
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.spec.errors import InvalidJob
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
    if mount.dst == WORK or PurePosixPath(mount.dst).is_relative_to("/trainer"):
        raise InvalidJob(f"mounts: {mount.dst} is where the job's own files are. Choose another destination.")
