"""What an install depends on, the variables that pip gets, and its failure."""

from __future__ import annotations

import hashlib
import re
from urllib.parse import quote

from prefect_trainer.node.installs import may_pass
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import SetupError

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
    return SetupError(f"packages: pip failed:\n{output}", passing=may_pass(output))
