"""Installing a job's packages once, into an image that later nodes and runs reuse."""

from __future__ import annotations

import dataclasses
import io
import json
import tarfile
import time
from collections import deque

from prefect_trainer.engines.base import Launch
from prefect_trainer.engines.container.images import Image
from prefect_trainer.engines.pip import cache_key, pip_env, pip_failure
from prefect_trainer.local import owners
from prefect_trainer.local.waiting import Progress, patiently
from prefect_trainer.node.installs import PIP_INSTALL
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.labels import Label
from prefect_trainer.transports.containers.api import LONG, Api, Container, Refused
from prefect_trainer.transports.containers.helpers import helper_spec, owner_lives

REPOSITORY = "localhost/prefect-trainer-packages"
# Variables come in a file that is gone before the commit: a container's own would be saved in the image.
_INSTALL = """
import json, os, subprocess, sys, tempfile
with open("/install.json") as file:
    order = json.load(file)
os.remove("/install.json")
env = {**os.environ, "PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_NO_CACHE_DIR": "1", "PIP_ROOT_USER_ACTION": "ignore"}
with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
    print(order["requirements"], file=file, flush=True)
    sys.exit(subprocess.call([sys.executable, *order["pip"], file.name], env={**env, **order["env"]}))
"""


def image_name(base: Image, plan: Plan) -> str:
    return f"{REPOSITORY}:{cache_key(base.id, plan)}"


def with_packages(
    api: Api, base: Image, launch: Launch, env: dict[str, str], network: str, progress: Progress
) -> Image:
    """The installing container's name is the lock, so jobs that race wait for one install."""
    tag = cache_key(base.id, launch.plan)
    labels = {Label.JOB: launch.plan.id}  # no others: the image keeps them, and would hand them to later jobs' nodes
    spec = helper_spec(base.id, [*base.python, "-c", _INSTALL], labels, f"prefect-trainer-install-{tag}")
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
                _install(api, container, launch.plan.requirements, env, progress)
                api.commit(container, REPOSITORY, tag)
        finally:
            api.remove(container)
    return dataclasses.replace(base, id=built["Id"])


def _wait_for_other(api: Api, name: str, job_id: str, progress: Progress) -> None:
    for other in api.containers(f"{Label.PART}=helper"):
        # No one will commit an install whose launcher has died, nor one of our own that the engine's outage cut short.
        if other.name == name and (other.labels[Label.JOB] == job_id or _is_abandoned(other)):
            return api.remove(other.id)
    progress.note("Waiting for another job that installs the same packages")
    progress.check()
    time.sleep(0.3)


def _is_abandoned(installer: Container) -> bool:
    alive = owners.is_alive(installer.labels[Label.OWNER])
    return alive is False or (installer.state != "running" and not owner_lives(installer))


def _install(api: Api, container: str, requirements: list[str], env: dict[str, str], progress: Progress) -> None:
    progress.note("Installing packages, once for this image and list")
    env = pip_env(requirements, env)
    order = json.dumps({"requirements": "\n".join(requirements), "pip": PIP_INSTALL, "env": env}).encode()
    archive, entry = io.BytesIO(), tarfile.TarInfo("install.json")
    entry.size = len(order)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(entry, io.BytesIO(order))
    api.upload(container, "/", archive, tar.offset)
    api.start(container)
    lines: deque[str] = deque(maxlen=30)

    def follow() -> int:
        for chunk in api.logs(container, timeout=LONG):
            for line in chunk.decode(errors="replace").splitlines():
                lines.append(line)
                progress.note(f"pip: {line}")
        return api.wait(container)

    if patiently(follow, progress):
        raise pip_failure(list(lines))
