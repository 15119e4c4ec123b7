"""The engine that the user has chosen, read from the variables and files of Docker's and Podman's command lines."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from docker.errors import DockerException
from docker.tls import TLSConfig
from docker.utils import kwargs_from_env

from prefect_trainer.spec.errors import EngineUnavailable


@dataclass(frozen=True)
class Candidate:
    engine: str
    address: str
    why: str
    tls: TLSConfig | None = None
    ssh_options: tuple[str, ...] = ()


def by_address(engine: str, address: str, why: str) -> Candidate:
    """Make a candidate for an address.

    It gets the keys of the context or connection that has this address, so that a job's engine is found again.
    """
    address = address if "://" in address else f"tcp://{address}"
    plain = Candidate(engine, address, why)
    if address.startswith("unix://"):
        return plain
    with _reading(engine):
        if engine == "podman":
            if key := os.environ.get("CONTAINER_SSHKEY"):
                return replace(plain, ssh_options=("-i", key))
            known = list(_connections().values())
        else:
            if not address.startswith("ssh://") and (tls := kwargs_from_env().get("tls")):
                return replace(plain, tls=tls)
            known = [_context(path.parent) for path in sorted(_docker_folder().glob("contexts/meta/*/meta.json"))]
    return next((replace(other, why=why) for other in known if other.address == address), plain)


def by_variable(engine: str) -> Candidate | None:
    env = os.environ
    if engine == "docker" and env.get("DOCKER_HOST"):
        return by_address(engine, env["DOCKER_HOST"], "DOCKER_HOST")
    if engine == "docker":
        return _named_context(env.get("DOCKER_CONTEXT"))
    if name := env.get("CONTAINER_CONNECTION"):
        if found := _connections().get(name):
            return found
        raise EngineUnavailable(f"The Podman connection {name!r} does not exist. See `podman system connection ls`.")
    return by_address(engine, env["CONTAINER_HOST"], "CONTAINER_HOST") if env.get("CONTAINER_HOST") else None


def current_context() -> Candidate | None:
    config = _docker_folder() / "config.json"
    if os.environ.get("DOCKER_CONTEXT") or not os.path.isfile(config):
        return None
    with _reading("docker"):
        return _named_context(json.loads(config.read_bytes() or "{}").get("currentContext"))


def default_connection() -> Candidate | None:
    return _connections().get("")


@contextmanager
def _reading(engine: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, AttributeError, DockerException) as error:
        raise EngineUnavailable(f"The settings of the `{engine}` command cannot be read: {error!r}") from None


def _docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def _named_context(name: str | None) -> Candidate | None:
    if not name or name == "default":
        return None
    folder = _docker_folder() / "contexts/meta" / hashlib.sha256(name.encode()).hexdigest()
    if not os.path.isdir(folder):
        raise EngineUnavailable(f"The Docker context {name!r} does not exist. See `docker context ls`.")
    with _reading("docker"):
        return _context(folder)


def _context(folder: Path) -> Candidate:
    meta = json.loads((folder / "meta.json").read_bytes())
    endpoint = meta["Endpoints"].get("docker", {})
    keys = {path.stem: str(path) for path in (folder.parents[1] / "tls" / folder.name).glob("docker/*.pem")}
    pair = (keys["cert"], keys["key"]) if "cert" in keys else None
    tls = TLSConfig(pair, keys.get("ca"), verify=not endpoint.get("SkipTLSVerify")) if keys else None
    return Candidate("docker", endpoint.get("Host", ""), f"the context {meta['Name']}", tls)


def _connections() -> dict[str, Candidate]:
    """Read Podman's connections by name, with the default one under "" as well."""
    from podman.domain.config import PodmanConfig  # Docker's users need not import it

    with _reading("podman"):
        config = PodmanConfig().attrs  # its own `services` trips over a containers.conf that has none
        old, new = config.get("engine", {}), config.get("Connection", {})
        services = old.get("service_destinations", {}) | new.get("Connections", {})
        found = {name: _connection(name, service) for name, service in services.items()}
    default = found.get(new.get("Default") or old.get("active_service"))
    return found | ({"": default} if default else {})


def _connection(name: str, service: dict[str, Any]) -> Candidate:
    fields = {key.lower().replace("_", ""): value for key, value in service.items()}
    options = ["-i", fields["identity"]] if fields.get("identity") else []
    if fields.get("ismachine"):  # its host key is new each time that it is made
        options += ["-o", "NoHostAuthenticationForLocalhost=yes"]
    return Candidate("podman", fields["uri"], f"the connection {name}", ssh_options=tuple(options))
