"""Creating a node's container, with our login to S3 kept out of what the engine shows."""

from __future__ import annotations

import io
import tarfile
from dataclasses import replace

from prefect_trainer._remote.store.addresses import KEY, LOGIN, LOGIN_FILE, LOGIN_FILES
from prefect_trainer.engines.container.staging.mounted import OUTPUT
from prefect_trainer.engines.container.transport.api import Api
from prefect_trainer.engines.container.transport.specs import ContainerSpec


def create_node(api: Api, spec: ContainerSpec) -> str:
    """Create a container. A key goes in by a file that the node removes, since `docker inspect` shows variables."""
    if KEY[0] not in spec.env.get(LOGIN, ""):
        return api.create(spec)
    env, entry, archive = dict(spec.env), tarfile.TarInfo(f"{LOGIN_FILES}{spec.name}"), io.BytesIO()
    login, env[LOGIN_FILE] = env.pop(LOGIN).encode(), f"{OUTPUT}/{entry.name}"
    entry.size = len(login)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(entry, io.BytesIO(login))
    container = api.create(replace(spec, env=env))
    api.upload(container, OUTPUT, archive, tar.offset)
    return container
