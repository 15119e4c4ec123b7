"""One real S3 server for a test's launcher and its nodes, with a way in between that can be cut, slowed or refused."""

import inspect
import os
import random
import shutil
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from prefect_trainer import Client
from support import stores
from support.servers import Relay
from support.waiting import missing


@dataclass
class Bucket:
    root: str  # a prefix of the test's own
    api: object
    relay: Relay  # for the launcher, and the nodes of the process backend
    socket: Path

    def names(self, address):
        prefix = address.removeprefix(f"s3://{stores.BUCKET}/") + "/"
        pages = self.api.get_paginator("list_objects_v2").paginate(Bucket=stores.BUCKET, Prefix=prefix)
        return sorted(item["Key"].removeprefix(prefix) for page in pages for item in page.get("Contents", ()))

    def checkpoints(self, address):
        """Their steps, whole or not."""
        return sorted({int(name.split("-")[1]) for name in self.names(address) if name.startswith("checkpoints/step-")})

    def read(self, address):
        return self.api.get_object(**self._key(address))["Body"].read().decode()

    def write(self, address, text):
        self.api.put_object(**self._key(address), Body=text.encode())

    def delete(self, address):
        self.api.delete_object(**self._key(address))

    def _key(self, address):
        return {"Bucket": stores.BUCKET, "Key": address.removeprefix(f"s3://{stores.BUCKET}/")}


@pytest.fixture(scope="session")
def s3_process():
    if not stores.WEED:
        missing("SeaweedFS is not installed; run .ci/tools/server.sh")
    folder = Path(tempfile.mkdtemp(prefix="s3-", dir="/var/tmp"))
    folder.chmod(0o755)  # for a rootless engine
    try:
        with stores.s3_server(folder) as (port, api):
            (folder / "s3.sock").chmod(0o777)
            yield port, api, folder / "s3.sock"
    finally:
        shutil.rmtree(folder)


@pytest.fixture
def bucket(s3_process, monkeypatch):
    """The launcher has its login in its own variables."""
    port, api, socket = s3_process
    with Relay(port) as relay:
        for name, value in stores.s3_variables(relay.port).items():
            monkeypatch.setenv(name, value)
        yield Bucket(f"s3://{stores.BUCKET}/{uuid.uuid4().hex}", api, relay, socket)


def _lead_to_socket():
    import socket
    import threading
    from contextlib import suppress

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    listener = socket.create_server(("", 9000))
    print("listening on", socket.gethostbyname(socket.gethostname()), flush=True)
    while True:
        near, far = listener.accept()[0], socket.socket(socket.AF_UNIX)
        far.connect("/s3/s3.sock")
        for pair in ((near, far), (far, near)):
            threading.Thread(target=copy, args=pair, daemon=True).start()


@contextmanager
def reaching(site, bucket):
    """Meanwhile the site's jobs have their outputs in the bucket. Pods get no login of ours, so theirs is set."""
    before, settings = site.backend, {"output_root": bucket.root}
    with ExitStack() as ending:
        ending.callback(setattr, site, "backend", before)
        if site.name not in ("process", "kubernetes"):
            name = f"store{uuid.uuid4().hex[:10]}"
            settings |= {"network": name, "subnet_pool": f"10.214.{random.randrange(64) * 4}.0/22"}
            ending.callback(site.api.delete, f"/networks/{name}")
        if site.name != "process":
            client = site.client(**settings | {"output_root": before.output_root})
            files = {"relay.py": f"{inspect.getsource(_lead_to_socket)}\n_lead_to_socket()"}
            job_id, _ = site.start(
                client=client, script="relay.py", files=files, mounts=[f"{bucket.socket.parent}:/s3"]
            )
            ending.callback(lambda: [Client().stop(job.id) for job in reversed(site.own_jobs())])
            site.wait_for_line(job_id, "listening on")
            env = stores.s3_variables(9000, site.lines(job_id, regex="listening on")[0].split()[-1])
            is_pod = site.name == "kubernetes"
            settings["env"] = {name: value for name, value in env.items() if is_pod or "ACCESS_KEY" not in name}
            settings |= {"storage_claim": None} if is_pod else {}
        site.backend = before.model_copy(update=settings)
        yield


@pytest.fixture
def in_store(site, bucket):
    with reaching(site, bucket):
        yield bucket


def files_under(folder):
    return sorted(
        os.path.relpath(os.path.join(parent, name), folder) for parent, _, names in os.walk(folder) for name in names
    )
