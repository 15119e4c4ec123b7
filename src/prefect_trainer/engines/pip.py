"""How pip is run, and what its failure means."""

from __future__ import annotations

import hashlib
import re
from urllib.parse import quote

from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import SetupError

PIP_INSTALL = ["-m", "pip", "install", "--no-input", "--disable-pip-version-check", "--progress-bar=off", "-r"]
_FORMAT = 1


def cache_key(base: str, plan: Plan) -> str:
    """Names what pip would install over `base`. A secret is no part of it, so a new token costs no new install."""
    text = "\n".join(plan.requirements)
    variables = {
        (name, value)
        for group in plan.groups
        for name, value in group.env.items()
        if name.startswith("PIP_") or f"${{{name}}}" in text
    }
    return hashlib.sha256(repr((_FORMAT, base, text, sorted(variables))).encode()).hexdigest()[:24]


def pip_env(requirements: list[str], env: dict[str, str]) -> dict[str, str]:
    """pip pastes a variable into a URL as it is, where a password's `/` or `#` would end the host's name."""
    logins = " ".join(re.findall(r"://([^/\s]*)@", "\n".join(requirements)))
    names = re.findall(r"\$\{(\w+)\}", logins)
    if unset := [name for name in names if name not in env]:
        raise SetupError(f"packages: a URL needs ${{{unset[0]}}}. Set it in `secrets`, `env` or `copy_env`.")
    return env | {name: quote(env[name].strip(), safe="") for name in names}


def pip_failure(lines: list[str]) -> SetupError:
    output = "\n".join(lines)
    passing = re.search(
        r"ReadTimeoutError|IncompleteRead|Connection reset|too many 5\d\d|HTTP error (429|5\d\d)", output
    )
    return SetupError(f"packages: pip failed:\n{output}", passing=bool(passing))
