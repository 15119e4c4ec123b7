"""Finding an engine as its own command line would."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docker.context import ContextAPI
from docker.context.config import get_current_context_name
from docker.errors import DockerException
from docker.utils import kwargs_from_env

from prefect_trainer.engines.container.api import Api
from prefect_trainer.engines.container.docker_api import DockerApi
from prefect_trainer.spec.backends import ContainerSettings
from prefect_trainer.spec.errors import EngineError, EngineUnavailable

SYSTEM_SOCKETS = {"docker": "/var/run/docker.sock", "podman": "/run/podman/podman.sock"}
_HOW_TO_START = {
    "docker": "Docker: open Docker Desktop, or run `sudo systemctl start docker` or `colima start`.",
    "podman": "Podman: run `systemctl --user start podman.socket` or `podman machine start`.",
}
_connected: dict[tuple[str, str, int], Api] = {}


@dataclass(frozen=True)
class Candidate:
    engine: str
    address: str
    why: str
    login: Any = None  # Docker's TLS settings, or Podman's SSH key


def find_api(settings: ContainerSettings) -> Api:
    engines = ("docker", "podman") if settings.engine == "auto" else (settings.engine,)
    tried = []
    for candidate in candidates(engines, settings.host):
        try:
            return _connect(candidate, allow_podman=settings.engine == "auto")
        except EngineError as error:
            tried.append(f"  {candidate.engine}, {candidate.why}: {candidate.address}: {error}")
    advice = [_HOW_TO_START[engine] for engine in engines]
    raise EngineUnavailable("\n".join(["No container engine answers. Tried:", *tried, *advice]))


def candidates(engines: tuple[str, ...], host: str | None) -> list[Candidate]:
    """An engine that the user has chosen is never swapped for a guess: that could be the wrong machine."""
    chosen = {engine: (_chosen_docker if engine == "docker" else _chosen_podman) for engine in engines}
    if host:
        return [Candidate(engine, host, "the backend's host", _login_for(engine, host)) for engine in engines]
    named = {engine: candidate for engine, find in chosen.items() if (candidate := find())}
    return [*named.values(), *(guess for engine in engines if engine not in named for guess in _guesses(engine))]


def _connect(candidate: Candidate, allow_podman: bool) -> Api:
    key = (candidate.engine, candidate.address, os.getpid())
    if candidate.address.startswith("unix://") and not os.path.exists(candidate.address.removeprefix("unix://")):
        raise EngineUnavailable("no such socket")
    if key not in _connected:
        _connected[key] = _open(candidate)
    api = _connected[key]
    if api.name != candidate.engine and not allow_podman:
        raise EngineUnavailable("this is Podman's socket; choose the engine `podman`")
    return api


def _open(candidate: Candidate) -> Api:
    if candidate.engine == "docker":
        api = DockerApi(candidate.address, candidate.login)
        if not api.is_podman:
            return api
    from prefect_trainer.engines.container.podman_api import PodmanApi  # Docker's users need not import it

    return PodmanApi(candidate.address, candidate.login if candidate.engine == "podman" else None)


def _chosen_docker() -> Candidate | None:
    try:
        if address := os.environ.get("DOCKER_HOST"):
            return Candidate("docker", address, "DOCKER_HOST", kwargs_from_env().get("tls"))
        name = os.environ.get("DOCKER_CONTEXT") or get_current_context_name()
        context = None if name == "default" else ContextAPI.get_context(name)
    except DockerException as error:
        raise EngineUnavailable(f"Docker's settings cannot be read: {error}") from None
    if name != "default" and not (context and context.Host):
        raise EngineUnavailable(f"The Docker context {name!r} does not exist. See `docker context ls`.")
    return Candidate("docker", str(context.Host), f"the context {name}", context.TLSConfig) if context else None


def _chosen_podman() -> Candidate | None:
    if address := os.environ.get("CONTAINER_HOST"):
        return Candidate("podman", address, "CONTAINER_HOST", os.environ.get("CONTAINER_SSHKEY"))
    if name := os.environ.get("CONTAINER_CONNECTION"):
        if name not in (connections := _podman_connections()):
            raise EngineUnavailable(
                f"The Podman connection {name!r} does not exist. See `podman system connection ls`."
            )
        return connections[name]
    return None


def _podman_connections() -> dict[str, Candidate]:
    """By name, and the default one under "" as well."""
    from podman.domain.config import PodmanConfig

    found = {}
    with suppress(KeyError, TypeError):  # podman-py trips over a configuration that has no connections
        config = PodmanConfig()
        for name, service in (*config.services.items(), ("", config.active_service)):
            if service:
                settings = {key.lower(): value for key, value in service.attrs.items()}
                found[name] = Candidate(
                    "podman", settings["uri"], f"the connection {service.id}", settings.get("identity")
                )
    return found


def _login_for(engine: str, host: str) -> Any:
    if host.startswith("unix://"):
        return None
    if engine == "podman":
        keys = (connection.login for connection in _podman_connections().values() if connection.address == host)
        return os.environ.get("CONTAINER_SSHKEY") or next(keys, None)
    contexts = (context.TLSConfig for context in ContextAPI.contexts() if context.Host == host)
    return next(contexts, None) or kwargs_from_env().get("tls")


def _guesses(engine: str) -> Iterator[Candidate]:
    home, runtime = Path.home(), os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
    sockets = {
        "docker": (
            ("the system's socket", SYSTEM_SOCKETS["docker"]),
            ("rootless", f"{runtime}/docker.sock"),
            ("Docker Desktop", home / ".docker/run/docker.sock"),
            ("Docker Desktop", home / ".docker/desktop/docker.sock"),
            ("Colima", f"{os.environ.get('COLIMA_HOME', home / '.colima')}/default/docker.sock"),
            ("Colima", home / ".config/colima/default/docker.sock"),
        ),
        "podman": (
            ("the user's socket", f"{runtime}/podman/podman.sock"),
            ("the system's socket", SYSTEM_SOCKETS["podman"]),
            ("Podman machine", f"{tempfile.gettempdir()}/podman/podman-machine-default-api.sock"),
            ("Podman machine", home / ".local/share/containers/podman/machine/podman.sock"),
        ),
    }
    yield from (Candidate(engine, f"unix://{path}", why) for why, path in sockets[engine])
    if engine == "podman" and (default := _podman_connections().get("")):
        yield default
