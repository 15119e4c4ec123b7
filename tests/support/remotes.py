"""A real SSH server and a real image registry, both on the loopback address."""

import asyncio
import getpass
import gzip
import hashlib
import io
import json
import os
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import tarfile
import tempfile
import threading
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from prefect_trainer.local.locks import locked
from support.docs import ROOT
from support.servers import free_port, kill_tree
from support.waiting import missing, until


def tool(path):
    found = ROOT / ".cache/containers" / path
    found = str(found) if found.exists() else shutil.which(found.name)
    return found or missing(f"{Path(path).name} is not installed; run .ci/tools/containers.sh")


def socket_of(site):
    address = site.api.address
    return address.removeprefix("unix://") if address.startswith("unix://") else missing("the engine is not local")


@contextmanager
def running(argv, log, **options):
    with log.open("w") as file:
        process = subprocess.Popen(argv, stdout=file, stderr=file, stdin=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        kill_tree(process.pid)
        process.wait()


def wait_for_text(log, text, process):
    until(lambda: text in log.read_text() or process.poll() is not None, what=text)
    assert process.poll() is None, log.read_text()


@contextmanager
def ssh_server(site, folder, monkeypatch):
    """Gives the engine's ssh:// address. `ssh` then reads its configuration from `folder`, and not the user's."""
    sshd, port, path = tool("usr/sbin/sshd"), free_port(), socket_of(site)
    docker = shutil.which("docker") or (site.name == "docker" and missing("the docker command is not installed"))
    folder.mkdir()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd.conf").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        "StrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f"SetEnv DOCKER_HOST=unix://{path} HOME={folder} PATH={os.path.dirname(docker or '/bin/')}:/usr/bin:/bin\n"
    )
    (folder / "ssh.conf").write_text(f"IdentityFile {folder}/user\nUserKnownHostsFile {folder}/known\n")
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh.conf "$@"\n')
    (folder / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    with running([sshd, "-D", "-e", "-f", folder / "sshd.conf"], folder / "log") as server:
        wait_for_text(folder / "log", "Server listening", server)
        yield f"ssh://{getpass.getuser()}@127.0.0.1:{port}{'' if site.name == 'docker' else path}"


@contextmanager
def tls_server(site, folder):
    """Gives the engine's tcp:// address. It admits only the keys in `folder`, which has them under Docker's names."""
    folder.mkdir(parents=True)
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = "-subj /CN=tests -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{make} {names}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.create_default_context(
        ssl.Purpose.CLIENT_AUTH, cafile=shutil.copy(folder / "cert.pem", folder / "ca.pem")
    )
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    context.verify_mode = ssl.CERT_REQUIRED

    async def copy(source, sink):
        with suppress(OSError), closing(sink):
            while data := await source.read(1 << 16):
                sink.write(data)

    async def join(reader, writer):
        far_reader, far_writer = await asyncio.open_unix_connection(socket_of(site))
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async def serve():
        server = await asyncio.start_server(join, sock=listener, ssl=context)
        await asyncio.to_thread(done.wait)
        server.close()

    listener, done = socket.create_server(("127.0.0.1", 0)), threading.Event()
    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    try:
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        done.set()


def beside_engine(site):
    """The start of a command that has the same loopback address as the engine."""
    if sys.platform != "linux":
        missing("the engine is in a virtual machine")
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(socket_of(site))
        pid = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    # A thread of the engine may be visiting a container's namespace, so most of them decide.
    threads = {}
    for path in Path(f"/proc/{pid}/task").glob("*/ns/net") if os.getuid() == 0 else ():
        with suppress(OSError):
            threads.setdefault(os.readlink(path), []).append(path)
    usual = max(threads, key=lambda name: len(threads[name]), default=None)
    if usual not in (None, os.readlink("/proc/self/ns/net")):
        return ["nsenter", f"--net={threads[usual][0]}"]
    return []


class Registry:
    """Private. Its images are written straight into its storage."""

    USER, PASSWORD = "trainer", "pa55-w0rd-of-the-registry"

    def __init__(self, site, folder):
        self.address, self.folder, self.process = f"127.0.0.1:{free_port()}", folder, None
        self._site, self._store, self.names = site, folder / "docker/registry/v2", []

    @contextmanager
    def serving(self):
        import bcrypt

        self.folder.mkdir(exist_ok=True)
        hashed = bcrypt.hashpw(self.PASSWORD.encode(), bcrypt.gensalt(4)).decode()
        (self.folder / "users").write_text(f"{self.USER}:{hashed}\n")
        config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(self.folder)}}}
        config |= {"http": {"addr": self.address}, "auth": {"htpasswd": {"realm": "tests", "path": "users"}}}
        (self.folder / "config.yml").write_text(json.dumps(config))
        argv = [*beside_engine(self._site), tool("usr/bin/docker-registry"), "serve", "config.yml"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("REGISTRY_")}
        with running(argv, self.folder / "log", cwd=self.folder, env=env) as self.process:
            wait_for_text(self.folder / "log", "listening on", self.process)
            yield self

    def publish(self, repository, says):
        """The test image with a variable SAYS and one more layer. Gives its name, and a file that the layer needs."""
        base = self._site.api.image(self._site.image("python"))
        layer = io.BytesIO()
        with tarfile.open(fileobj=layer, mode="w") as tar:
            tar.addfile(tarfile.TarInfo(f"layer-{uuid.uuid4().hex}"))
        below = base["RootFS"]["Layers"]
        config = {"architecture": base["Architecture"], "os": "linux"}
        config["config"] = {"Env": [*(base["Config"].get("Env") or ()), f"SAYS={says}"]}
        config["rootfs"] = {"type": "layers", "diff_ids": [*below, _digest(layer.getvalue())]}
        kind = "application/vnd.docker."
        top = self._blob(repository, gzip.compress(layer.getvalue()), f"{kind}image.rootfs.diff.tar.gzip")
        manifest = {"schemaVersion": 2, "mediaType": f"{kind}distribution.manifest.v2+json"}
        manifest["config"] = self._blob(repository, json.dumps(config).encode(), f"{kind}container.image.v1+json")
        manifest["layers"] = [*(top | {"digest": digest} for digest in below), top]
        if self._site.name == "docker":  # Podman sees that it has these layers, and asks for none of them
            manifest["layers"][:-1] = [top | self._saved_layer(repository, base["Id"], digest) for digest in below]
        digest = self._blob(repository, json.dumps(manifest).encode(), "")["digest"]
        for link in (f"revisions/{digest.replace(':', '/')}", "tags/latest/current"):
            _write(self._store / "repositories" / repository / "_manifests" / link / "link", digest.encode())
        self.names.append(manifest["config"]["digest"])
        return f"{self.address}/{repository}", self._link(repository, top["digest"])

    def _saved_layer(self, repository, image, diff_id):
        """Taken from the engine once for all tests."""
        folder = Path(os.environ["PREFECT_TRAINER_TEST_RUN"], f"layers-{image[-12:]}")
        with locked(folder.with_suffix(".lock")):
            if not (folder / "whole").exists():
                with tempfile.TemporaryFile() as archive:
                    archive.writelines(self._site.api.stream("GET", f"/images/{image}/get"))
                    archive.seek(0)
                    with tarfile.open(fileobj=archive) as tar:
                        names = json.load(tar.extractfile("manifest.json"))[0]["Layers"]
                        for name, layer in zip(names, self._site.api.image(image)["RootFS"]["Layers"], strict=True):
                            content = tar.extractfile(name).read()
                            _write(folder / layer[7:] / _digest(content), content)
                (folder / "whole").touch()
        [saved] = (folder / diff_id[7:]).iterdir()
        if not self._data(saved.name).exists():
            self._data(saved.name).parent.mkdir(parents=True)
            self._data(saved.name).symlink_to(saved)
        _write(self._link(repository, saved.name), saved.name.encode())
        return {"size": saved.stat().st_size, "digest": saved.name}

    def _data(self, digest):
        return self._store / "blobs/sha256" / digest[7:9] / digest[7:] / "data"

    def _link(self, repository, digest):
        return self._store / "repositories" / repository / "_layers/sha256" / digest[7:] / "link"

    def _blob(self, repository, content, kind):
        digest = _digest(content)
        _write(self._data(digest), content)
        _write(self._link(repository, digest), digest.encode())
        return {"mediaType": kind, "size": len(content), "digest": digest}


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@contextmanager
def shared_folder():
    """One that every user can write to, so also the owner of a rootless engine."""
    with tempfile.TemporaryDirectory(prefix="trainer-tests-") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)
