"""The variables with which we, and nodes that see neither ours nor our ~/.aws, log in to a store or a hub."""

from __future__ import annotations

import importlib
import json
import os
import re

from prefect_trainer._remote.store.addresses import KEY, LOGIN, overlay
from prefect_trainer.local.waiting import Progress
from prefect_trainer.spec.errors import SetupError

# The rest of a job's variables describe its nodes: HF_HUB_OFFLINE or a path in the image would break the fetch.
_FOR_THE_FETCH = re.compile(r"HF_TOKEN|HF_ENDPOINT|AWS_(?!.*(_FILE|_BUNDLE)$).*")
_PLACE = re.compile(r"AWS_(ENDPOINT_URL(_S3)?|(DEFAULT_)?REGION)")
_EXPIRES = (
    "The nodes upload with a temporary login, and can save nothing once that has expired. For a long job, give a key "
    "in `secrets`."
)


def fetch_env(jobs_own: dict[str, str]) -> dict[str, str]:
    given = {name: value for name, value in jobs_own.items() if _FOR_THE_FETCH.fullmatch(name)}
    return overlay(dict(os.environ), given)


def for_nodes(store: str | None, nodes_own: dict[str, str], progress: Progress) -> dict[str, str]:
    """Give the variable with our login, if nodes upload to S3. Those with a key of their own do not get ours."""
    if not (store or "").startswith("s3://"):
        return {}
    ours, has_own_key = fetch_env(nodes_own), KEY[0] in nodes_own
    login = {} if has_own_key or KEY[0] in ours else _from_files(ours.get("AWS_PROFILE"))
    login |= {name: value for name, value in ours.items() if _PLACE.fullmatch(name)}
    login |= {name: ours[name] for name in KEY if name in ours and KEY[0] in ours and not has_own_key}
    if login.get("AWS_SESSION_TOKEN"):
        progress.warn(_EXPIRES)
    return {LOGIN: json.dumps(login)}


def _from_files(profile: str | None) -> dict[str, str]:
    """Read our login to S3 from the AWS configuration.

    A machine's own role is left out: nodes find that by themselves, and renew it.
    """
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
