"""Our login to S3, for containers, which see neither our variables nor our ~/.aws."""

from __future__ import annotations

import importlib
import io
import json
import re
import tarfile
from dataclasses import replace

from prefect_trainer._remote.store.addresses import KEY, LOGIN, LOGIN_FILE, LOGIN_FILES
from prefect_trainer.engines.common.inputs import fetch_env
from prefect_trainer.local.waiting import Progress
from prefect_trainer.outputs.mounted import OUTPUT
from prefect_trainer.spec.errors import SetupError
from prefect_trainer.transports.containers.api import Api
from prefect_trainer.transports.containers.specs import ContainerSpec

_PLACE = re.compile(r"AWS_(ENDPOINT_URL(_S3)?|(DEFAULT_)?REGION)")
_EXPIRES = (
    "The nodes upload with a temporary login, and can save nothing once that has expired. For a long job, give a key "
    "in `secrets`."
)


def login_variable(nodes_own: dict[str, str], progress: Progress) -> dict[str, str]:
    """Nodes that have a key of their own do not get ours."""
    ours, has_own_key = fetch_env(nodes_own), KEY[0] in nodes_own
    login = {} if has_own_key or KEY[0] in ours else _from_files(ours.get("AWS_PROFILE"))
    login |= {name: value for name, value in ours.items() if _PLACE.fullmatch(name)}
    login |= {name: ours[name] for name in KEY if name in ours and KEY[0] in ours and not has_own_key}
    if login.get("AWS_SESSION_TOKEN"):
        progress.warn(_EXPIRES)
    return {LOGIN: json.dumps(login)}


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


def _from_files(profile: str | None) -> dict[str, str]:
    """Nodes find a machine's own role by themselves, and renew it."""
    errors = importlib.import_module("botocore.exceptions")
    try:
        session = importlib.import_module("botocore.session").Session(profile=profile)
        for provider in ("iam-role", "container-role"):
            session.get_component("credential_provider").remove(provider)
        found, settings = session.get_credentials(), session.get_scoped_config()
        login = dict(zip(KEY, found.get_frozen_credentials(), strict=False)) if found else {}
    except (errors.BotoCoreError, errors.ClientError) as error:
        raise SetupError(f"output: your login to S3 cannot be used: {error}") from None
    login |= {"AWS_DEFAULT_REGION": settings.get("region"), "AWS_ENDPOINT_URL": settings.get("endpoint_url")}
    return {name: value for name, value in login.items() if value}
