"""The settings of plain machines that are reached by SSH."""

from __future__ import annotations

import ipaddress
import posixpath
import re
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator

from prefect_trainer._remote.store.addresses import is_store
from prefect_trainer.spec.backends import BackendSettings, ContainerSettings
from prefect_trainer.spec.fields import Argv
from prefect_trainer.spec.model import suggest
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
_NOT_FOR_HOSTS = {
    "output_root": "set the backend's own",
    "network": "nodes use their host's network",
    "subnet_pool": "nodes use their host's network",
    "user": "nodes run as the user who logs in",
}


def _names(value: object) -> object:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return value
    return [name for item in items for name in re.split(r"[,\s]+", str(item)) if name]


def _lines(value: object) -> object:
    return [line for line in value.splitlines() if line.strip()] if isinstance(value, str) else value


def _container(value: object) -> object:
    """A block would be saved as a reference, and a model alone passes over a misspelt field."""
    known = ContainerSettings.model_fields
    if isinstance(value, ContainerSettings):
        return {name: getattr(value, name) for name in known}
    if not isinstance(value, dict):
        return value
    if unknown := [name for name in value if name not in known]:
        raise ValueError(f"{unknown[0]}: unknown field.{suggest(unknown[0], known)}")
    return {name: each for name, each in value.items() if each not in (None, "")}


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


class SSHSettings(LoginSettings):
    kind: ClassVar[str] = "ssh"
    address_fields: ClassVar[tuple[str, ...]] = ("hosts",)

    hosts: Annotated[list[str], BeforeValidator(_names)] = Field(
        description="The machines, as your own `ssh` knows them: HOST or USER@HOST."
    )
    container: Annotated[ContainerSettings, BeforeValidator(_container)] = Field(
        default_factory=ContainerSettings, description="For jobs with an `image`."
    )
    output_root: Text | None = Field(
        None, description="A folder that all hosts share, or s3://BUCKET/PREFIX. By default files come to this machine."
    )

    def public(self) -> dict[str, Any]:
        return super().public() | {"container": self.container.public()}

    def hidden(self) -> dict[str, Any]:
        return self.container.hidden()

    @classmethod
    def restored(cls, public: dict[str, Any], hidden: dict[str, Any]) -> BackendSettings:
        return cls(**public | {"container": public.get("container", {}) | hidden})

    @field_validator("hosts")
    @classmethod
    def _hosts(cls, hosts: list[str]) -> list[str]:
        if not hosts:
            raise ValueError("name one or more, as in ssh:gpu1,gpu2")
        for host in hosts:
            if not HOST.fullmatch(host):
                raise ValueError(f"{host!r} is not HOST or USER@HOST. A port belongs in ~/.ssh/config or ssh_options.")
            if hosts.count(host) > 1:
                raise ValueError(f"{host} is named twice")
        return hosts

    @field_validator("container")
    @classmethod
    def _on_hosts(cls, container: ContainerSettings) -> ContainerSettings:
        for name, why in _NOT_FOR_HOSTS.items():
            if getattr(container, name) not in (ContainerSettings.model_fields[name].default, "host"):
                raise ValueError(f"{name}: it does not apply here; {why}")
        if container.host and not container.host.startswith("unix://"):
            raise ValueError("host: it must be the unix:// socket of the engine on each host")
        return container
