"""Getting an image, and finding out how to run Python in it."""

from __future__ import annotations

import json
import re
import threading
import time
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any

from docker import auth
from docker.errors import InvalidRepository

from prefect_trainer.engines.base import Progress
from prefect_trainer.engines.container.api import Api, Refused
from prefect_trainer.engines.container.helpers import helper_spec
from prefect_trainer.engines.waiting import in_background, patiently
from prefect_trainer.spec.backends import ContainerSettings
from prefect_trainer.spec.errors import SetupError
from prefect_trainer.spec.home import home, write_whole

ENTRYPOINT_PATIENCE = 15
_PASSING = re.compile(r"timeout|timed out|reset by peer|\bEOF\b|toomanyrequests|\b(429|50[0234]) ", re.IGNORECASE)
_PROBE = "import json, os, sys; print('\\nPROBE' + json.dumps([os.getpid(), sys.executable, dict(os.environ)]))"
_NOT_THE_ENTRYPOINTS = {"HOME", "HOSTNAME", "PWD", "OLDPWD", "SHLVL", "TERM", "_", "container", "LC_CTYPE"}


@dataclass
class Image:
    id: str
    digest: str = ""
    user: str = ""
    python: list[str] = field(default_factory=lambda: ["python3"])  # behind the entry point, if that sets it up
    env: dict[str, str] = field(default_factory=dict)


def get_image(api: Api, name: str, settings: ContainerSettings, labels: dict[str, str], progress: Progress) -> Image:
    found = api.image(name)
    if settings.pull_policy == "Always" or (not found and settings.pull_policy == "IfNotPresent"):
        try:
            _pull(api, name, settings, progress)
        except Refused as error:
            if not found:
                raise SetupError(
                    _pull_failure(name, error, settings), passing=bool(_PASSING.search(str(error)))
                ) from None
            progress.warn(f"Could not pull {name}, so the local copy is used: {error}")
        found = api.image(name)
    if not found:
        raise SetupError(f"image: {api.name} does not have {name}, and pull_policy is {settings.pull_policy}.")
    image = describe(found)
    if (entrypoint := found["Config"].get("Entrypoint")) and not _known_entrypoint(image):
        write_whole(
            home("images") / f"{image.id[-32:]}.json", json.dumps(_probe(api, image, entrypoint, labels, progress))
        )
        _known_entrypoint(image)
    return image


def describe(found: dict[str, Any]) -> Image:
    """With what an earlier run has learned of its entry point."""
    digest = next(iter(found.get("RepoDigests") or ()), found["Id"])
    image = Image(found["Id"], digest, found["Config"].get("User") or "")
    _known_entrypoint(image)
    return image


def _known_entrypoint(image: Image) -> bool:
    path = home("images") / f"{image.id[-32:]}.json"
    if path.exists():
        known = json.loads(path.read_bytes())
        image.python, image.env = known.get("python", image.python), known.get("env", {})
    return path.exists()


def _probe(api: Api, image: Image, entrypoint: list[str], labels: dict[str, str], progress: Progress) -> dict[str, Any]:
    """Try the entry point once, with no network or files of the user's, to see whether it runs what it is given."""
    if entrypoint[:2] == ["/bin/sh", "-c"] and not re.search(r"\$\{?[@*0]", " ".join(entrypoint)):
        return {"format": 1}
    progress.note("Checking whether the image's ENTRYPOINT sets up an environment, once for this image")
    spec = helper_spec(image.id, [*entrypoint, "python3", "-c", _PROBE], labels)
    spec.user, spec.workdir = image.user, ""
    container = api.create(spec)
    try:
        api.start(container)
        output = in_background(lambda: b"".join(api.logs(container)))
        deadline = time.monotonic() + ENTRYPOINT_PATIENCE
        while not wait([output], timeout=0.2).done and time.monotonic() < deadline:
            progress.check()
        answer = output.done() and re.search(rb"^PROBE(\[.*)$", output.result(), re.MULTILINE)
    except Refused:  # the entry point itself cannot be started
        answer = None
    finally:
        api.remove(container)
    if not answer:
        progress.note("The ENTRYPOINT runs something of its own, so nodes start without it")
        return {"format": 1}
    pid, python, env = json.loads(answer[1])
    if pid == 1:
        return {"format": 1, "python": [*entrypoint, "python3"]}
    # It stays as the parent, where it would swallow our signals. Its environment is all that we need of it.
    return {"format": 1, "python": [python], "env": {k: v for k, v in env.items() if k not in _NOT_THE_ENTRYPOINTS}}


def _registry(image: str) -> str:
    try:
        return str(auth.resolve_repository_name(image)[0])
    except InvalidRepository as error:
        raise SetupError(f"image: {error}") from None


def _credentials(image: str, settings: ContainerSettings) -> dict[str, str] | None:
    """The block's login goes only to the registry that it is for."""
    ours = auth.resolve_index_name(settings.registry or "docker.io") == _registry(image)
    if ours and settings.registry_username and settings.registry_password:
        return {"username": settings.registry_username, "password": settings.registry_password.get_secret_value()}
    return None


def _pull_failure(image: str, error: Refused, settings: ContainerSettings) -> str:
    advice = "Check its name."
    if re.search("denied|unauthorized|auth", str(error), re.IGNORECASE):
        advice += " If it is private, log in, or give the backend credentials"
        advice += "." if _credentials(image, settings) else f" with registry={_registry(image)!r}."
    return f"image: {image} could not be pulled: {error}. {advice}"


def _pull(api: Api, image: str, settings: ContainerSettings, progress: Progress) -> None:
    progress.note(f"Pulling {image}")
    abandoned = threading.Event()

    def pull() -> None:
        layers: dict[str, dict[str, int]] = {}
        shown = time.monotonic()
        for item in api.pull(image, _credentials(image, settings)):
            if abandoned.is_set():
                return
            if item.get("error"):
                raise Refused(500, item["error"])
            if item.get("status") == "Downloading":
                layers[item["id"]] = item["progressDetail"]
            if time.monotonic() - shown > 3:
                shown = time.monotonic()
                done, total = (
                    sum(layer.get(key, 0) for layer in layers.values()) / 1e6 for key in ("current", "total")
                )
                progress.note(
                    f"Pulling {image}: " + (f"{done:,.0f} of {total:,.0f} MB" if done < total else item["status"])
                )

    try:
        patiently(pull, progress)
    finally:
        abandoned.set()
    progress.note(f"Pulled {image}")
