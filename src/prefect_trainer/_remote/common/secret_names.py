"""Recognizing secrets by their names."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

SHORTEST = 8  # a shorter value would mask ordinary words
_MAY_BE_SECRET = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|_KEY|APIKEY|AUTH_STRING", re.IGNORECASE)
_SECRET = re.compile(
    r"(.*_)?(\w*TOKEN|SECRET|\w*PASSW(OR)?D|PASSPHRASE|CREDENTIALS?|AUTH_STRING"
    r"|(API|ACCESS|ACCOUNT|AUTH|LICENSE|PRIVATE|SECRET)_?KEY)(_\d+)?"
)
_OF_A_TOKENIZER = re.compile(r"(.*_)?(BOS|CLS|END|EOS|IMAGE|INITIALIZER|MASK|PAD|PLACEHOLDER|SEP|START|STOP|UNK)_TOKEN")


def may_be_secret(name: str) -> bool:
    """Return whether a name may be that of a secret. This is the wide test, for where a false alarm costs little."""
    return bool(_MAY_BE_SECRET.search(name))


def is_secret(name: str, value: str) -> bool:
    """Return whether a named value is a secret.

    This is the narrow test, for a value that will be masked: `--metric_key accuracy` or `TOKENIZER_DIR` must not be.
    """
    name = name.strip("-+").upper().replace("-", "_").replace(".", "_")
    if len(value) < SHORTEST or _OF_A_TOKENIZER.fullmatch(name) or "TRAINER_" in value:
        return False
    looks_random = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-][\w+/=-]{15,}", value)
    is_path = value.startswith(("/", "./", "~/")) and name.endswith(("CREDENTIALS", "PRIVATE_KEY"))
    return bool(
        (_SECRET.fullmatch(name) and not is_path) or (looks_random and re.search(r"(^|_)(KEY|SECRET|TOKEN)(_|$)", name))
    )


def in_env(env: Mapping[str, str]) -> list[str]:
    return [name for name, value in env.items() if is_secret(name, value)]


def values_in(data: object) -> list[str]:
    """Find the secrets among variables, keyword arguments or a command's arguments, however they are nested."""
    if isinstance(data, Mapping):
        named = [value for name, value in data.items() if isinstance(value, str) and is_secret(str(name), value)]
        return named + values_in(list(data.values()))
    if isinstance(data, str):
        pairs = re.findall(r"""(?<![\w.+-])([\w.+-]+)=["']?([^\s"']+)""", data)
        pairs += re.findall(r"""(?<!\S)(--[\w.-]+) +["']?([^\s"'-][^\s"']*)""", data)
        return [value for name, value in pairs if is_secret(name, value)]
    if not isinstance(data, (list, tuple)):
        return []
    words = [each if isinstance(each, str) else "" for each in data]
    flagged = (pair for pair in zip(words, words[1:]) if pair[0].startswith("--") and not pair[1].startswith("--"))
    return [value for flag, value in flagged if is_secret(flag, value)] + [
        each for item in data for each in values_in(item)
    ]


def without_prefects(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables without Prefect's credentials.

    A worker's login to Prefect can read every Secret block, so nothing that we start inherits it.
    """
    is_login = re.compile(r"PREFECT_.*(_KEY|AUTH_STRING|PASSWORD|CONNECTION_URL|CUSTOM_HEADERS)").fullmatch
    return {name: value for name, value in env.items() if not is_login(name)}


def to_mask(declared: list[str]) -> list[str]:
    """Name the variables that a node masks: the job's secrets, and any from its image or login that looks like one."""
    return list(dict.fromkeys([*declared, *in_env(os.environ)]))
