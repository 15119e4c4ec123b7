"""Finding an engine as its own command line would."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from prefect_trainer.engines.container.settings import ContainerSettings
from prefect_trainer.engines.container.transport import choices
from prefect_trainer.engines.container.transport.api import Api
from prefect_trainer.engines.container.transport.choices import Candidate
from prefect_trainer.engines.container.transport.docker_api import DockerApi
from prefect_trainer.spec.errors import EngineError, EngineUnavailable

SYSTEM_SOCKETS = {"docker": "/var/run/docker.sock", "podman": "/run/podman/podman.sock"}
_HOW_TO_START = {
    "docker": "Docker: open Docker Desktop, or run `sudo systemctl start docker` or `colima start`.",
    "podman": "Podman: run `systemctl --user start podman.socket` or `podman machine start`.",
}
_connected: dict[tuple[str, str, int], Api] = {}


def find_api(settings: ContainerSettings) -> Api:
    engines = ("docker", "podman") if settings.engine == "auto" else (settings.engine,)
    tried = []
    for candidate in candidates(engines, settings.host):
        try:
            api = _connect(candidate)
            if api.name in engines:
                return api
            cause = "this is Podman; choose the engine `podman`"
        except EngineError as error:
            cause = str(error).rpartition("does not answer: ")[2]
        tried.append(f"  {candidate.engine}, {candidate.why}: {candidate.address}: {cause}")
    advice = [_HOW_TO_START[engine] for engine in engines]
    raise EngineUnavailable("\n".join(["No container engine answers. Tried:", *tried, *advice]))


def candidates(engines: tuple[str, ...], host: str | None) -> Iterator[Candidate]:
    """Yield the engines to try, in order.

    An engine that the user has chosen is never swapped for a guess: that could be the wrong machine.
    """
    if host:
        yield from (choices.by_address(engine, host, "the backend's host") for engine in engines)
        return
    if named := [candidate for engine in engines if (candidate := choices.by_variable(engine))]:
        yield from named
        return
    for engine in engines:
        context = choices.current_context() if engine == "docker" else None
        yield from [context] if context else _usual_places(engine)
        if context and not context.address.startswith("unix://"):
            return


def _connect(candidate: Candidate) -> Api:
    path = candidate.address.removeprefix("unix://")
    if path != candidate.address and not os.access(path, os.W_OK):
        denied = "permission denied; join the group that owns it, or use a rootless engine"
        raise EngineUnavailable(denied if os.path.exists(path) else "no such socket")
    key = (candidate.engine, candidate.address, os.getpid())
    if key not in _connected:
        try:
            api = _open(candidate)
        except (ValueError, KeyError, TypeError) as error:
            raise EngineUnavailable(f"not the address of such an engine ({error})") from None
        _connected[key] = _connected[(api.name, *key[1:])] = api
    return _connected[key]


def _open(candidate: Candidate) -> Api:
    if candidate.engine == "docker":
        api = DockerApi(candidate.address, candidate.tls)
        if not api.is_podman:
            return api
    from prefect_trainer.engines.container.transport.podman_api import PodmanApi  # Docker's users need not import it

    return PodmanApi(candidate.address, candidate.ssh_options)


def _usual_places(engine: str) -> Iterator[Candidate]:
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
    local = [Candidate(engine, f"unix://{path}", why) for why, path in sockets[engine]]
    default = [found] if engine == "podman" and (found := choices.default_connection()) else []
    # Only on Linux does `podman` prefer this machine to its default connection. A machine's socket spares us SSH.
    elsewhere = default and sys.platform != "linux" and "@127.0.0.1:" not in default[0].address
    yield from default if elsewhere else local + default
