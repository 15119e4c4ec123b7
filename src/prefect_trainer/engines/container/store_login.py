"""Our login to S3, for containers, which see neither our variables nor our ~/.aws."""

from __future__ import annotations

import importlib
import json
import re

from prefect_trainer.engines.inputs import fetch_env
from prefect_trainer.local.waiting import Progress
from prefect_trainer.node.store.addresses import LOGIN
from prefect_trainer.spec.errors import SetupError

_PLACE = re.compile(r"AWS_(ENDPOINT_URL(_S3)?|(DEFAULT_)?REGION)")
_KEY = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_EXPIRES = (
    "The nodes upload with a temporary login, and can save nothing once that has expired. For a long job, give a key "
    "in `secrets`."
)


def login_variable(nodes_own: dict[str, str], progress: Progress) -> dict[str, str]:
    """Nodes that have a key of their own do not get ours."""
    ours, has_own_key = fetch_env(nodes_own), _KEY[0] in nodes_own
    login = {} if has_own_key or _KEY[0] in ours else _from_files(ours.get("AWS_PROFILE"))
    login |= {name: value for name, value in ours.items() if _PLACE.fullmatch(name)}
    login |= {name: ours[name] for name in _KEY if name in ours and _KEY[0] in ours and not has_own_key}
    if login.get("AWS_SESSION_TOKEN"):
        progress.warn(_EXPIRES)
    return {LOGIN: json.dumps(login)}


def _from_files(profile: str | None) -> dict[str, str]:
    """Nodes find a machine's own role by themselves, and renew it."""
    errors = importlib.import_module("botocore.exceptions")
    try:
        session = importlib.import_module("botocore.session").Session(profile=profile)
        for provider in ("iam-role", "container-role"):
            session.get_component("credential_provider").remove(provider)
        found, settings = session.get_credentials(), session.get_scoped_config()
        login = dict(zip(_KEY, found.get_frozen_credentials(), strict=False)) if found else {}
    except (errors.BotoCoreError, errors.ClientError) as error:
        raise SetupError(f"output: your login to S3 cannot be used: {error}") from None
    login |= {"AWS_DEFAULT_REGION": settings.get("region"), "AWS_ENDPOINT_URL": settings.get("endpoint_url")}
    return {name: value for name, value in login.items() if value}
