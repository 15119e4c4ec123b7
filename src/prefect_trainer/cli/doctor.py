"""`prefect-trainer doctor`: what is in order, and how to mend what is not. It starts no Prefect server."""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import httpx
import prefect
from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from pydantic import BaseModel

from prefect_trainer import engines, resolve
from prefect_trainer.cli.output import print_json, print_table, show_notes
from prefect_trainer.client import Client
from prefect_trainer.engines.base import Engine
from prefect_trainer.inspection import inspect_runtime
from prefect_trainer.local.home import home
from prefect_trainer.spec.backends import BackendSettings, ContainerSettings, ProcessSettings
from prefect_trainer.spec.errors import TrainerError
from prefect_trainer.transports.containers.api import Api

GIB = 1 << 30
_TOOLKIT = {
    "docker": "run `sudo nvidia-ctk runtime configure --runtime=docker`, and restart Docker",
    "podman": "run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`",
}


class Finding(BaseModel):
    """A warning matters only to some jobs. What has failed stops all."""

    check: str
    status: Literal["ok", "warning", "failed"] = "ok"
    found: str
    remedy: str | None = None


def doctor(arguments: Namespace) -> int:
    backend = resolve.backend(arguments.backend)
    show_notes(logging.WARNING)
    findings = list(_findings(backend, arguments.image))
    if arguments.json:
        print_json(findings)
    else:
        print_table(("Check", "Status", "Found"), ((item.check, item.status, item.found) for item in findings))
        for item in findings:
            if item.remedy:
                print(f"\n{item.check}: {item.remedy}")
    return int(any(item.status == "failed" for item in findings))


def _findings(backend: BackendSettings | None, image: str | None) -> Iterator[Finding]:
    usual = [ProcessSettings(), ContainerSettings(engine="docker"), ContainerSettings(engine="podman")]
    gpus = _gpus()
    for settings in [backend] if backend else usual:
        yield from _engine(settings, needed=backend is not None, has_gpus=gpus.status == "ok")
    yield gpus
    yield _shared_memory()
    yield _output(backend)
    yield _prefect()
    if image:
        yield _trial(backend, image)


def _engine(settings: BackendSettings, *, needed: bool, has_gpus: bool) -> Iterator[Finding]:
    if isinstance(settings, ProcessSettings):
        yield _python(settings.python or sys.executable)
        return
    name = getattr(settings, "engine", settings.kind).replace("auto", "container")
    try:
        engine: Engine = engines.connect(settings)
        jobs = len(engine.jobs())
    except TrainerError as error:
        yield Finding(check=name, status="failed" if needed else "warning", found="does not answer", remedy=str(error))
        return
    api = getattr(engine, "api", None)
    if not isinstance(api, Api):
        yield Finding(check=name, found=f"answers, and holds {jobs} jobs")
        return
    facts = api.facts
    found = f"{api.address}: {facts.cpus} CPUs, {facts.memory / GIB:.0f} GiB{', rootless' * facts.rootless}"
    if missing := [limit for limit in ("cpus", "memory") if limit not in facts.limits]:
        remedy = f"Jobs cannot limit {' or '.join(missing)}. Use cgroup v2, and delegate its controllers to the engine."
        yield Finding(check=api.name, status="warning", found=f"{found}, without limits", remedy=remedy)
    else:
        yield Finding(check=api.name, found=found)
    if has_gpus and api.address.startswith("unix://") and not _passes_gpus(api):
        remedy = f"Install the NVIDIA Container Toolkit, {_TOOLKIT[api.name]}."
        yield Finding(check=f"{api.name} GPUs", status="warning", found="no NVIDIA runtime or CDI file", remedy=remedy)


def _passes_gpus(api: Api) -> bool:
    if any(any(Path(folder).glob("*nvidia*")) for folder in ("/etc/cdi", "/var/run/cdi")):
        return True
    return api.name == "docker" and bool(
        shutil.which("nvidia-container-runtime-hook") or "nvidia" in api.call("GET", "/info").json().get("Runtimes", ())
    )


def _python(python: str) -> Finding:
    probe = "import importlib.util as u, platform; print(platform.python_version(), bool(u.find_spec('torch')))"
    try:
        version, has_torch = _output_of([os.path.expanduser(python), "-c", probe]).split()[-2:]
    except (OSError, ValueError, subprocess.SubprocessError):
        remedy = "Set the backend's `python` to an interpreter of Python 3.9 or newer."
        return Finding(check="process", status="failed", found=f"{python} does not run", remedy=remedy)
    if has_torch == "True":
        return Finding(check="process", found=f"Python {version}, with torch")
    remedy = f"For PyTorch jobs, run `{python} -m pip install torch`, or put torch in the job's `packages`."
    return Finding(check="process", status="warning", found=f"Python {version}, without torch", remedy=remedy)


def _gpus() -> Finding:
    try:
        listed = [line for line in _output_of(["nvidia-smi", "-L"]).splitlines() if line.startswith("GPU")]
    except FileNotFoundError:
        remedy = "Jobs on this machine can use only CPUs. If it has an NVIDIA GPU, install the driver."
        return Finding(check="GPUs", status="warning", found="no nvidia-smi", remedy=remedy)
    except (OSError, subprocess.SubprocessError):
        listed = []
    if not listed:
        remedy = "Run `nvidia-smi` to see why. After an update of the driver, restart the machine."
        return Finding(check="GPUs", status="warning", found="nvidia-smi lists none", remedy=remedy)
    return Finding(check="GPUs", found="; ".join(line.partition(" (UUID")[0] for line in listed))


def _shared_memory() -> Finding:
    if not os.path.isdir("/dev/shm"):
        return Finding(check="shared memory", found="this system has no /dev/shm to run out of")
    free = shutil.disk_usage("/dev/shm").free
    found = f"{free / GIB:.2f} GiB free in /dev/shm"
    if free >= GIB:
        return Finding(check="shared memory", found=found)
    remedy = (
        "Data loaders on the process backend may run out. Run `sudo mount -o remount,size=8G /dev/shm`, or start this "
        "container with --shm-size=8g. Container nodes have their own: `resources.shm`."
    )
    return Finding(check="shared memory", status="warning", found=found, remedy=remedy)


def _output(backend: BackendSettings | None) -> Finding:
    remedy = "Point PREFECT_TRAINER_HOME, or the backend's `output_root`, to a roomy folder that you can write."
    given = backend.output_root if backend and backend.kind != "kubernetes" else None
    try:
        root = Path(given).expanduser().absolute() if given else home("runs")
    except OSError as error:
        return Finding(check="output", status="failed", found=str(error), remedy=remedy)
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding(check="output", status="failed", found=f"{root} cannot be written", remedy=remedy)
    free = shutil.disk_usage(existing).free
    found = f"{free / GIB:.0f} GiB free in {root}"
    if free < 5 * GIB:
        return Finding(check="output", status="warning", found=found, remedy=remedy)
    return Finding(check="output", found=found)


def _prefect() -> Finding:
    settings = get_current_settings()
    start = "Run `prefect server start`, and `prefect config set PREFECT_API_URL=http://127.0.0.1:4200/api`."
    if not settings.api.url and not settings.server.ephemeral.enabled:
        return Finding(check="Prefect", status="failed", found="no API is set, and no temporary server", remedy=start)
    if not settings.api.url:
        remedy = f"Each run waits for a temporary server, which has no UI. {start}"
        return Finding(check="Prefect", status="warning", found=f"{prefect.__version__}, no API is set", remedy=remedy)
    url = httpx.URL(settings.api.url).copy_with(userinfo=b"")
    try:
        get_client(sync_client=True).read_block_type_by_slug("container-backend")
    except ObjectNotFound:
        remedy = "To edit them in the UI, run `prefect block register -m prefect_trainer.blocks`."
        return Finding(check="Prefect", status="warning", found=f"{url} does not know our blocks", remedy=remedy)
    except httpx.HTTPStatusError as error:
        remedy = "Check PREFECT_API_URL, and PREFECT_API_KEY or PREFECT_API_AUTH_STRING."
        return Finding(check="Prefect", status="failed", found=f"{url}: {error.response.status_code}", remedy=remedy)
    except httpx.HTTPError:
        return Finding(check="Prefect", status="failed", found=f"{url} does not answer", remedy=start)
    return Finding(check="Prefect", found=f"{prefect.__version__}, with {url}")


def _trial(backend: BackendSettings | None, image: str) -> Finding:
    try:
        contents = inspect_runtime(Client(backend), "plain", image)
    except TrainerError as error:
        return Finding(check="trial job", status="failed", found=f"{image} did not run", remedy=str(error))
    memory = f", {contents.shared_memory / GIB:.1f} GiB of shared memory" if contents.shared_memory else ""
    return Finding(check="trial job", found=f"Python {contents.python}{memory}")


def _output_of(argv: list[str]) -> str:
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=True).stdout
