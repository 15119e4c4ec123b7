"""Building a job's Dockerfile, once for each content, and pushing it for a cluster. It gets none of its variables."""

from __future__ import annotations

import base64
import hashlib
import json
import re
import tempfile
from collections import deque
from contextlib import closing
from typing import Any
from urllib.parse import quote

import requests
from docker.utils.json_stream import json_stream

from prefect_trainer.engines.container.images import get_image, local_image
from prefect_trainer.engines.container.settings import ContainerSettings
from prefect_trainer.engines.container.transport import logins
from prefect_trainer.engines.container.transport.api import LONG, Api, Refused
from prefect_trainer.engines.container.transport.detection import find_api
from prefect_trainer.engines.container.unused_images import note_use
from prefect_trainer.local.debug import ignoring
from prefect_trainer.local.home import home, read_notes, write_notes
from prefect_trainer.local.waiting import Progress, interruptibly
from prefect_trainer.packaging.builds import DOCKERFILE, Build
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import EngineError, InvalidJob, SetupError
from prefect_trainer.spec.images import Image
from prefect_trainer.spec.labels import Label


def image_for(api: Api, name: str, plan: Plan, settings: ContainerSettings, progress: Progress) -> Image:
    """Get an image: build it if it is the job's own, and else pull it as the pull policy says."""
    if not plan.build or name != plan.build.image:
        return get_image(api, name, settings, progress)
    note_use(plan.build.tag)
    if not local_image(api, name):
        _build(api, plan.build, plan.id, settings, progress)
    if not (image := local_image(api, name)):
        raise SetupError("dockerfile: the build has ended with no image", transient=True)
    return image


def check_repository(plan: Plan, repository: str | None) -> None:
    if plan.build and not repository:
        raise InvalidJob("dockerfile: the cluster must pull the image. Give the backend a `repository` to push it to.")


def publish(plan: Plan, repository: str | None, progress: Progress) -> None:
    """Build the job's image on this machine and push it. The plan's nodes then name its digest."""
    groups = [group for group in plan.groups if plan.build and group.image == plan.build.image]
    if not plan.build or not groups or not repository:
        return
    note = home("images") / f"{hashlib.sha256(f'{repository} {plan.build.tag}'.encode()).hexdigest()[:32]}.json"
    if not (digest := read_notes(note).get("digest")):
        try:
            api = find_api(settings := ContainerSettings())
            digest = _push(
                api, image_for(api, plan.build.image, plan, settings, progress), repository, plan.build.tag, progress
            )
        except EngineError as error:  # this machine's, which says nothing of the cluster
            raise SetupError(f"dockerfile: {error}") from None
        write_notes(note, {"digest": digest})
    for group in groups:
        group.image = f"{repository}@{digest}"


def _build(api: Api, build: Build, job_id: str, settings: ContainerSettings, progress: Progress) -> None:
    if build.digest() != build.tag:
        raise SetupError(f"dockerfile: {build.context} has changed since the job was launched. Launch it again.")
    progress.note(f"Building {build.dockerfile}, once for this content")
    bases = re.findall(r"^\s*FROM\s+(?:--\S+\s+)*(\S+)", build.dockerfile.read_text("utf-8-sig"), re.I | re.M)
    found = {
        logins.registry_of(base): logins.block_login(base, settings) or logins.saved_login(base, api.name)
        for base in bases
    }
    headers = {
        "Content-Type": "application/x-tar",
        "X-Registry-Config": _encoded({name: each for name, each in found.items() if each}),
    }
    params = {
        "t": build.image,
        "dockerfile": DOCKERFILE,
        "forcerm": "true",
        "layers": "true",
        "labels": json.dumps({Label.JOB: job_id}),
    }
    params |= {"platform": settings.platform} if settings.platform else {}
    params |= {"networkmode": "host"} if settings.network == "host" and api.name == "docker" else {}
    with tempfile.TemporaryFile() as archive:
        build.write_archive(archive)
        archive.seek(0)
        try:
            response = api.call(
                "POST", "/build", params=params, data=archive, headers=headers, stream=True, timeout=LONG
            )
        except Refused as error:
            raise SetupError(f"dockerfile: {error}") from None
        _follow(api, response, "build", progress)


def _push(api: Api, image: Image, repository: str, tag: str, progress: Progress) -> str:
    progress.note(f"Pushing the image to {repository}")
    api.call("POST", f"/images/{image.id}/tag", params={"repo": repository, "tag": tag})
    headers = {"X-Registry-Auth": _encoded(logins.saved_login(repository, api.name) or {})}
    path = f"/images/{quote(f'{repository}:{tag}', safe='/:')}/push"
    lines = _follow(
        api,
        api.call("POST", path, params={"quiet": "false"}, headers=headers, stream=True, timeout=LONG),
        "push",
        progress,
    )
    if not (digests := re.findall(r"[Dd]igest: (sha256:[0-9a-f]{64})", "\n".join(lines))):
        raise SetupError(f"dockerfile: {api.name} has not told the digest that it pushed to {repository}")
    return str(digests[-1])


def _follow(api: Api, response: requests.Response, what: str, progress: Progress) -> list[str]:
    """Show the output of a build or a push, and return its last lines. The engine works for as long as we listen."""
    lines: deque[str] = deque(maxlen=20)

    def read() -> None:
        items: Any = json_stream(chunk.decode(errors="replace") for chunk in api.chunks(response))
        for item in items:
            if error := item.get("error") or (item.get("errorDetail") or {}).get("message"):
                raise SetupError("\n".join([f"dockerfile: the {what} failed: {error.strip()}", *lines]))
            text = item.get("stream") or ("" if item.get("id") else item.get("status", ""))
            text = f"digest: {item['manifestdigest']}" if item.get("manifestdigest") else text
            for line in filter(str.strip, re.sub(r"\x1b\[\d*m", "", text).splitlines()):
                lines.append(line)
                progress.note(f"{what}: {line}")

    with closing(response):
        try:
            interruptibly(read, progress)
        except BaseException:
            with ignoring(OSError, RuntimeError, ValueError):  # it has ended
                response.raw.shutdown()
            raise
    return list(lines)


def _encoded(fields: object) -> str:
    return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode()
