"""What Docker's and Podman's APIs share. Each client library brings the connection, and the rest is in its subclass."""

from __future__ import annotations

import json
import os
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any
from urllib.parse import quote

import requests
import urllib3

from prefect_trainer.spec.backends import ContainerSettings
from prefect_trainer.spec.errors import EngineError, EngineUnavailable
from prefect_trainer.spec.mounts import Mount

TIMEOUT = 120
QUIET_STREAM = 60  # a stream that says nothing for this long is opened again, in case it is dead
LONG = 3600
BUILT_IN_NETWORKS = ("host", "none")


class Refused(EngineError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def name_taken(self) -> bool:
        return self.status == 409 or any(words in str(self) for words in ("already in use", "already exists"))


@dataclass
class ContainerSpec:
    """A container in neither engine's terms. Only nodes get the backend's `settings`."""

    name: str
    image: str
    argv: list[str]
    labels: dict[str, str]
    env: dict[str, str] = field(default_factory=dict)
    user: str = "0:0"
    groups: list[str] = field(default_factory=list)
    workdir: str = "/"
    network: str = "none"
    aliases: list[str] = field(default_factory=list)
    mounts: list[Mount] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)  # UUIDs, or "all"
    cpus: float | None = None
    memory: int | None = None
    shm: int | None = None
    oci_runtime: str | None = None
    settings: ContainerSettings | None = None


@dataclass(frozen=True)
class Container:
    id: str
    name: str
    state: str
    labels: dict[str, str]


@dataclass(frozen=True)
class Facts:
    rootless: bool
    remapped: bool
    selinux: bool
    memory: int
    cpus: int
    limits: tuple[str, ...]  # those of "cpus" and "memory" that are enforced
    cdi: bool


class Api(ABC):
    name: str

    def __init__(self, address: str) -> None:
        self.address = address
        self.facts = self._facts(self._info())
        self.socket_owner = os.stat(address[len("unix://") :]).st_uid if address.startswith("unix://") else None

    @abstractmethod
    def _send(self, method: str, path: str, **options: Any) -> requests.Response: ...

    @abstractmethod
    def _facts(self, info: dict[str, Any]) -> Facts: ...

    @abstractmethod
    def container_request(self, spec: ContainerSpec) -> dict[str, Any]:
        """The body of the create call. Raises `InvalidJob` for an extra option that would be dropped."""

    @abstractmethod
    def network_request(self, name: str, subnet: str, labels: dict[str, str]) -> dict[str, Any]: ...

    @abstractmethod
    def resolves_names(self, network: dict[str, Any]) -> bool: ...

    @abstractmethod
    def subnets(self) -> list[str]:
        """Those of all the engine's networks."""

    @abstractmethod
    def pull(self, image: str, headers: dict[str, str]) -> requests.Response:
        """A stream of JSON objects. A failure may arrive as one with an `error`."""

    @abstractmethod
    def commit(self, container: str, repository: str, tag: str) -> None: ...

    def _info(self) -> dict[str, Any]:
        return dict(self.call("GET", "/info", timeout=60).json())

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, urllib3.exceptions.HTTPError) as error:
            cause: BaseException = error
            while inner := cause.__cause__ or cause.__context__:
                cause = inner
            raise EngineUnavailable(f"{self.name} at {self.address} does not answer: {cause}") from None

    def call(self, method: str, path: str, body: Any = None, **options: Any) -> requests.Response:
        if body is not None:
            options |= {"data": json.dumps(body), "headers": {"Content-Type": "application/json"}}
        with self._reaching():
            response = self._send(method, path, **{"timeout": TIMEOUT, **options})
            if response.status_code < 400:
                return response
            message = response.text
        with suppress(ValueError, KeyError, TypeError):
            message = json.loads(message)["message"]
        raise Refused(response.status_code, f"{self.name}: {message.strip()}")

    def find(self, path: str) -> dict[str, Any] | None:
        """An object, or None if there is none."""
        try:
            found: dict[str, Any] = self.call("GET", path).json()
        except Refused as error:
            if error.status != 404:
                raise
            return None
        return found

    def labelled(self, path: str, *labels: str) -> list[dict[str, Any]]:
        params = {"all": "true", "filters": json.dumps({"label": labels})}
        found = self.call("GET", path, params=params).json()
        return (found["Volumes"] if isinstance(found, dict) else found) or []

    def containers(self, *labels: str) -> list[Container]:
        return [
            Container(item["Id"], item["Names"][0].lstrip("/"), item["State"], item["Labels"])
            for item in self.labelled("/containers/json", *labels)
            if item["Names"]
        ]

    def networks(self, label: str) -> dict[str, dict[str, str]]:
        return {item["Name"]: item["Labels"] for item in self.labelled("/networks", label)}

    def volumes(self, label: str) -> list[str]:
        return [item["Name"] for item in self.labelled("/volumes", label)]

    def network(self, name: str) -> dict[str, Any] | None:
        return self.find(f"/networks/{quote(name, safe='')}")

    def image(self, name: str) -> dict[str, Any] | None:
        return self.find(f"/images/{quote(name, safe='/:@')}/json")

    def state(self, container: str) -> dict[str, Any] | None:
        found = self.find(f"/containers/{container}/json")
        return found and found["State"]

    def create(self, spec: ContainerSpec) -> str:
        created = self.call("POST", "/containers/create", self.container_request(spec), params={"name": spec.name})
        for warning in created.json().get("Warnings") or ():
            if "discarded" in warning:
                raise Refused(400, f"{self.name} would drop a setting: {warning}")
        return str(created.json()["Id"])

    def start(self, container: str) -> None:
        self.call("POST", f"/containers/{container}/start")

    def wait(self, container: str, timeout: float = LONG) -> int:
        params = {"interval": "20ms"}  # Podman polls, by default four times a second
        answer = self.call("POST", f"/containers/{container}/wait", params=params, timeout=timeout).json()
        return int(answer["StatusCode"] if isinstance(answer, dict) else answer)

    def signal(self, container: str, name: str) -> None:
        with suppress(Refused):  # it has ended meanwhile
            self.call("POST", f"/containers/{container}/kill", params={"signal": name})

    def remove(self, container: str) -> None:
        """Returns when it is gone, even if someone else is removing it: until then it holds its network."""
        params = {"force": "true", "v": "true", "volumes": "true", "timeout": 0}
        deadline, tries = time.monotonic() + TIMEOUT, 0
        while True:
            try:
                self.call("DELETE", f"/containers/{container}", params=params)
                return
            except Refused as error:
                if error.status == 404 or not (state := self.state(container)):
                    return
                under_way = "already in progress" in str(error) or state["Status"] in ("removing", "stopping")
                tries += not under_way  # Podman fails to kill one that is exiting at that moment
                if tries > 5 or time.monotonic() > deadline:
                    raise
            time.sleep(0.05 * 2**tries)

    def delete(self, path: str) -> None:
        try:
            self.call("DELETE", path)
        except Refused as error:
            if error.status != 404:
                raise

    def logs(
        self, container: str, *, since: float | None = None, timeout: float = QUIET_STREAM, follow: bool = True
    ) -> Iterator[bytes]:
        """Both streams. Each piece comes behind an 8-byte header that ends with its length."""
        params = {"follow": str(follow).lower(), "stdout": "true", "stderr": "true"}
        params |= {"since": str(int(since))} if since else {}
        buffer = b""
        for chunk in self.stream("GET", f"/containers/{container}/logs", params=params, timeout=timeout):
            buffer += chunk
            pieces, start = [], 0
            while len(buffer) >= start + 8:
                end = start + 8 + struct.unpack_from(">I", buffer, start + 4)[0]
                if end > len(buffer):
                    break
                pieces.append(buffer[start + 8 : end])
                start = end
            buffer = buffer[start:]
            yield b"".join(pieces)

    def stream(self, method: str, path: str, **options: Any) -> Iterator[bytes]:
        with closing(self.call(method, path, stream=True, **options)) as response:
            yield from self.chunks(response)

    def chunks(self, response: requests.Response) -> Iterator[bytes]:
        with self._reaching():
            yield from response.iter_content(1 << 20)

    def upload(self, container: str, folder: str, archive: IO[bytes], size: int) -> None:
        """`size` leaves out tar's padding: Podman stops reading before it, and may then fail with a broken pipe."""
        archive.truncate(size)
        headers = {"Content-Type": "application/x-tar"}
        path = f"/containers/{container}/archive"
        for tries_left in (2, 1, 0):
            archive.seek(0)
            try:
                self.call("PUT", path, params={"path": folder}, data=archive, headers=headers, timeout=LONG)
                return
            except Refused as error:
                if not tries_left or "broken pipe" not in str(error):
                    raise

    def download(self, container: str, folder: str) -> Iterator[bytes]:
        """Names start inside the folder. Without the dot, the engines differ in that."""
        return self.stream("GET", f"/containers/{container}/archive", params={"path": f"{folder}/."}, timeout=LONG)


def ulimits(settings: ContainerSettings) -> list[tuple[str, int, int]]:
    return [(name, int(text.split(":")[0]), int(text.split(":")[-1])) for name, text in settings.ulimits.items()]


def merged(ours: Any, extra: Any, path: str = "") -> Any:
    """Our request with `extra_options` laid over it: lists and mappings grow, and a clash is refused."""
    if isinstance(ours, dict) and isinstance(extra, dict):
        return ours | {key: merged(ours.get(key), value, key) for key, value in extra.items()}
    if isinstance(ours, list) and isinstance(extra, list) and path.lower() != "entrypoint":
        return ours + extra
    if ours and ours != extra:
        raise ValueError(f"{path} is set by the job or another setting of the backend")
    return extra


def health_check(settings: ContainerSettings) -> dict[str, Any] | None:
    timing = {"Interval": 10 * 10**9, "Timeout": 30 * 10**9, "Retries": 3}  # in nanoseconds
    return {"Test": ["CMD", *settings.healthcheck], **timing} if settings.healthcheck else None
