"""What `doctor` says of a container engine."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from prefect_trainer.engines.base import Finding
from prefect_trainer.engines.container.transport.api import Api

_TOOLKIT = {
    "docker": "run `sudo nvidia-ctk runtime configure --runtime=docker`, and restart Docker",
    "podman": "run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`",
}


def examine(api: Api, has_gpus: bool) -> Iterator[Finding]:
    facts = api.facts
    found = f"{api.address}: {facts.cpus} CPUs, {facts.memory / 2**30:.0f} GiB"
    if facts.rootless:
        found += ", rootless"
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
