"""Installing a job's packages once, into an image that later nodes and runs reuse."""

from __future__ import annotations

import dataclasses
import inspect
import io
import tarfile
import time
from pathlib import Path
from typing import Any

from prefect_trainer._remote.common.programs import LAST_LINES
from prefect_trainer._remote.setup import installer, packages
from prefect_trainer.engines.base import Launch
from prefect_trainer.engines.container.transport.api import LONG, Api, Refused
from prefect_trainer.engines.container.transport.helpers import helper_spec, owner_lives
from prefect_trainer.engines.container.transport.specs import Container
from prefect_trainer.engines.container.unused_images import note_use
from prefect_trainer.local import owners
from prefect_trainer.local.waiting import Progress, interruptibly
from prefect_trainer.packaging.builds import REPOSITORY
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.images import Image
from prefect_trainer.spec.labels import Label

_REQUEST = "install.json"  # variables come in this file, as a container's own would be saved in the image
_FILES = "prefect-trainer-packages"


def image_name(base: Image, plan: Plan) -> str:
    return f"{REPOSITORY}:{plan.packages_key(base.id)}"


def with_packages(
    api: Api, base: Image, launch: Launch[Any], env: dict[str, str], network: str, progress: Progress
) -> Image:
    """Return the image with the job's packages, installing them if it does not exist yet.

    The installing container's name is the lock, so jobs that race wait for one install.
    """
    tag = launch.plan.packages_key(base.id)
    note_use(tag)
    labels = {Label.JOB: launch.plan.id}  # no others: the image keeps them, and would hand them to later jobs' nodes
    argv = [*base.python, "-c", inspect.getsource(installer), f"/{_REQUEST}"]
    spec = helper_spec(base.id, argv, labels, f"prefect-trainer-install-{tag}")
    spec.network, spec.env = network, base.env
    while not (built := api.image(f"{REPOSITORY}:{tag}")):
        try:
            container = api.create(spec)
        except Refused as error:
            if not error.name_taken:
                raise
            _wait_for_other(api, spec.name, launch.plan.id, progress)
            continue
        try:
            if not api.image(f"{REPOSITORY}:{tag}"):
                _install(api, container, launch, env, progress)
                api.commit(container, REPOSITORY, tag)
        finally:
            api.remove(container)
    return dataclasses.replace(base, id=built["Id"])


def _wait_for_other(api: Api, name: str, job_id: str, progress: Progress) -> None:
    for other in api.containers(f"{Label.PART}=helper"):
        # No one will commit an install whose client has died, nor one of our own that the engine's outage cut short.
        if other.name == name and (other.labels[Label.JOB] == job_id or _is_abandoned(other)):
            return api.remove(other.id)
    progress.note("Waiting for another job that installs the same packages")
    progress.check()
    time.sleep(0.3)


def _is_abandoned(container: Container) -> bool:
    alive = owners.is_alive(container.labels[Label.OWNER])
    return alive is False or (container.state != "running" and not owner_lives(container))


def _install(api: Api, container: str, launch: Launch[Any], env: dict[str, str], progress: Progress) -> None:
    progress.note("Installing packages, once for this image and list")
    request = packages.request(launch.plan.requirements, Path("/", _FILES), None, {"PIP_NO_CACHE_DIR": "1"} | env)
    archive, entry = io.BytesIO(), tarfile.TarInfo(_REQUEST)
    entry.size = len(request)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(entry, io.BytesIO(request))
        if launch.workspace.package_files.exists():
            tar.add(launch.workspace.package_files, _FILES, filter=_as_root)
    api.upload(container, "/", archive, tar.offset)
    api.start(container)

    def follow() -> int:
        for chunk in api.logs(container, timeout=LONG):
            for line in chunk.decode(errors="replace").splitlines():
                progress.note(f"pip: {line}")
        return api.wait(container)

    if exit_code := interruptibly(follow, progress):
        # Read again, since Podman may drop the last lines of a followed log.
        last = interruptibly(lambda: b"".join(api.logs(container, follow=False, tail=LAST_LINES)), progress)
        raise packages.failure("packages", exit_code, last.decode(errors="replace").splitlines()[-LAST_LINES:])


def _as_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Make root the owner of an archive's entry, since a rootless engine knows no user of ours."""
    entry.uid = entry.gid = 0
    return entry
