"""The settings of every backend that logs in to a host."""

from __future__ import annotations

import ipaddress
import posixpath
import re
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from prefect_trainer._remote.store.addresses import is_store
from prefect_trainer.spec.backends import BackendSettings
from prefect_trainer.spec.fields import Argv
from prefect_trainer.spec.units import Text

HOST = re.compile(r"\w[\w.@%+-]*", re.ASCII)
# These come first on ssh's command line, where the first value wins.
FIXED_OPTIONS = {
    "BatchMode": "yes",
    "StrictHostKeyChecking": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ClearAllForwardings": "yes",
    "ControlMaster": "no",  # a master that is there is still used
    "RemoteCommand": "none",
    "RequestTTY": "no",
}
_WITH_VALUE, _WITHOUT_VALUE = "BbcFIiJlmoPpS", "46Cav"


def _lines(value: object) -> object:
    return [line for line in value.splitlines() if line.strip()] if isinstance(value, str) else value


class LoginSettings(BackendSettings):
    """Of a backend whose machines we log in to."""

    ssh_options: Argv = Field(
        default_factory=list, title="SSH options", description="More arguments of `ssh`, such as -i and a key's path."
    )
    python: Text = Field("python3", description="The interpreter on the hosts, 3.9 or newer, as found after `setup`.")
    setup: Annotated[list[Text], BeforeValidator(_lines)] = Field(
        default_factory=list, description="Lines for the login shell, such as `conda activate train`."
    )
    subnet: str | None = Field(
        None, description="The network that nodes meet on, such as 10.0.0.0/24. By default the fastest that works."
    )

    @field_validator("ssh_options")
    @classmethod
    def _options(cls, options: list[str]) -> list[str]:
        words = iter(options)
        for word in words:
            if re.fullmatch(f"-[{_WITHOUT_VALUE}]+", word):
                continue
            if not re.match(f"-[{_WITH_VALUE}]", word) or not (value := word[2:].strip() or next(words, "")):
                raise ValueError(f"{word!r} is not an option for logging in with its value, as in [-p, 2222]")
            name, _, given = re.sub(r"[\s=]+", "=", value.lower(), count=1).partition("=")
            for fixed, ours in FIXED_OPTIONS.items():
                if word[1] == "o" and name == fixed.lower() and given != ours:
                    raise ValueError(f"{fixed} is always {ours}")
        return options

    @field_validator("subnet")
    @classmethod
    def _subnet(cls, subnet: str | None) -> str | None:
        return str(ipaddress.IPv4Network(subnet.strip(), strict=False)) if subnet else None

    @field_validator("output_root")
    @classmethod
    def _shared_folder(cls, root: str | None) -> str | None:
        if root and not is_store(root) and not root.startswith("/"):
            raise ValueError(f"{root!r} is not an absolute path on the hosts, nor s3://BUCKET/PREFIX")
        return posixpath.normpath(root) if root and not is_store(root) else root
