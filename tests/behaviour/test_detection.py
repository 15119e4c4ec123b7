"""Finding the engine. Each product's socket is laid out in a temporary home, as a link to a real engine."""

import hashlib
import json
import os
import socket
import tempfile
from pathlib import Path

import pytest

from prefect_trainer import EngineUnavailable
from prefect_trainer.engines.container.settings import ContainerSettings
from prefect_trainer.engines.container.transport import detection
from support.remotes import socket_of, tls_server
from support.servers import Relay, free_port

pytestmark = pytest.mark.everywhere


@pytest.fixture
def machine(monkeypatch):
    """A machine with no engine. Its folder has a short name, as a socket's path must."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name in [name for name in os.environ if name.startswith(("DOCKER_", "CONTAINER_", "COLIMA_", "XDG_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", folder)
        monkeypatch.setenv("XDG_RUNTIME_DIR", f"{folder}/run")
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setattr(detection, "SYSTEM_SOCKETS", {"docker": f"{folder}/d.sock", "podman": f"{folder}/p.sock"})
        yield Path(folder)


def lay_out(site, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(socket_of(site))
    return f"unix://{path}"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def add_context(machine, name, address):
    folder = machine / ".docker/contexts/meta" / hashlib.sha256(name.encode()).hexdigest()
    write(folder / "meta.json", {"Name": name, "Metadata": {}, "Endpoints": {"docker": {"Host": address}}})


def found(**settings):
    api = detection.find_api(ContainerSettings(**settings))
    return api.name, api.address


def refusal(**settings):
    with pytest.raises(EngineUnavailable) as caught:
        found(**settings)
    return str(caught.value)


@pytest.mark.on("docker")
@pytest.mark.parametrize(
    "place",
    [
        "d.sock",
        "run/docker.sock",
        ".docker/run/docker.sock",
        ".docker/desktop/docker.sock",
        ".colima/default/docker.sock",
        ".config/colima/default/docker.sock",
    ],
)
def test_docker_is_found_where_its_products_put_it(site, machine, place):
    address = lay_out(site, machine / place)
    assert found() == ("docker", address)


@pytest.mark.on("podman")
def test_podman_is_found_where_it_puts_its_sockets_the_users_own_first(site, machine):
    machines = (".local/share/containers/podman/machine/podman.sock", "podman/podman-machine-default-api.sock")
    for place in (*machines, "p.sock", "run/podman/podman.sock"):
        address = lay_out(site, machine / place)
        assert found() == ("podman", address)


@pytest.mark.on("docker")
def test_docker_host_comes_before_the_named_context_and_that_before_the_current_one(site, machine, monkeypatch):
    lay_out(site, machine / "d.sock")
    add_context(machine, "named", named := lay_out(site, machine / "named.sock"))
    add_context(machine, "current", current := lay_out(site, machine / "current.sock"))
    write(machine / ".docker/config.json", {"currentContext": "current"})
    assert found() == ("docker", current)
    monkeypatch.setenv("DOCKER_CONTEXT", "default")
    assert found() == ("docker", f"unix://{machine}/d.sock")
    monkeypatch.setenv("DOCKER_CONTEXT", "named")
    assert found() == ("docker", named)
    monkeypatch.setenv("DOCKER_CONTEXT", "typo")
    assert "context 'typo' does not exist" in refusal()
    with Relay(socket_of(site)) as relay:
        monkeypatch.setenv("DOCKER_HOST", f"127.0.0.1:{relay.port}")
        assert found() == ("docker", f"tcp://127.0.0.1:{relay.port}")
        assert found(host=named) == ("docker", named)


@pytest.mark.on("docker")
@pytest.mark.parametrize("keys_from", ["variables", "context"])
def test_tls_keys_are_found_again_from_the_address_alone(site, machine, monkeypatch, keys_from):
    keys = machine / ".docker/contexts/tls" / hashlib.sha256(b"server").hexdigest() / "docker"
    with tls_server(site, keys) as address:
        assert address in refusal(engine="docker", host=address)
        if keys_from == "context":
            add_context(machine, "server", address)
        else:
            monkeypatch.setenv("DOCKER_CERT_PATH", str(keys))
            monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
        assert found(engine="docker", host=address) == ("docker", address)


@pytest.mark.on("podman")
def test_podmans_connections_are_read_from_both_of_its_files(site, machine, monkeypatch):
    old, new, other = (lay_out(site, machine / name) for name in ("old", "new", "other"))
    conf = machine / ".config/containers/containers.conf"
    write(conf, f'[engine]\nactive_service = "old"\n[engine.service_destinations.old]\nuri = "{old}"\n')
    assert found() == ("podman", old)
    write(conf, '[engine]\nruntime = "crun"\n')
    connections = {"Default": "new", "Connections": {"new": {"URI": new}, "other": {"URI": other}}}
    write(conf.with_name("podman-connections.json"), {"Connection": connections})
    assert found() == ("podman", new)
    monkeypatch.setenv("CONTAINER_HOST", old)
    assert found() == ("podman", old)
    monkeypatch.setenv("CONTAINER_CONNECTION", "other")
    assert found() == ("podman", other)
    monkeypatch.setenv("CONTAINER_CONNECTION", "typo")
    assert "connection 'typo' does not exist" in refusal()


@pytest.mark.on("podman")
def test_podman_behind_dockers_socket_is_driven_as_podman(site, machine):
    address = lay_out(site, machine / "d.sock")
    assert found() == ("podman", address)
    assert "choose the engine `podman`" in refusal(engine="docker")


@pytest.mark.on("podman")
def test_a_chosen_engine_that_is_down_is_not_swapped_for_another_machine(site, machine, monkeypatch):
    local = lay_out(site, machine / "run/podman/podman.sock")
    down = f"tcp://127.0.0.1:{free_port()}"
    add_context(machine, "server", down)
    add_context(machine, "desktop", f"unix://{machine}/gone.sock")
    write(machine / ".docker/config.json", {"currentContext": "server"})
    assert f"the context server: {down}" in refusal()
    write(machine / ".docker/config.json", {"currentContext": "desktop"})
    assert found() == ("podman", local)
    monkeypatch.setenv("DOCKER_HOST", down)
    assert f"DOCKER_HOST: {down}" in refusal()


def test_with_no_engine_the_error_lists_what_was_tried_and_how_to_start_one(machine):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{machine}/d.sock")
    message = refusal()
    assert f"{machine}/d.sock: [Errno" in message
    assert f"Colima: unix://{machine}/.colima/default/docker.sock: no such socket" in message
    assert f"{machine}/run/podman/podman.sock" in message
    assert "colima start" in message
    assert "podman machine start" in message
    assert "Docker" not in refusal(engine="podman")


def test_a_damaged_configuration_is_named(machine):
    write(machine / ".docker/config.json", "{")
    assert "settings of the `docker` command cannot be read" in refusal()
