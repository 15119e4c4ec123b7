"""What `doctor` says of the hosts."""

from __future__ import annotations

import secrets
from collections.abc import Iterator

from prefect_trainer._remote.host.caches import Caches
from prefect_trainer._remote.host.facts import Facts
from prefect_trainer._remote.host.outputs import Outputs
from prefect_trainer.engines.base import Finding
from prefect_trainer.engines.common.hosts.connection import Host
from prefect_trainer.engines.ssh import containers, network, provisioning
from prefect_trainer.engines.ssh.fleet import Fleet
from prefect_trainer.engines.ssh.settings import SSHSettings
from prefect_trainer.engines.ssh.staging import TIME_TO_SHOW, HostSetup, differences
from prefect_trainer.spec.errors import TrainerError

LITTLE_SPACE = 5 << 30


def examine(fleet: Fleet, settings: SSHSettings) -> Iterator[Finding]:
    up, faults = fleet.reach(enough=len(fleet.hosts))
    for fault in faults:
        yield Finding(check=fault.partition(": ")[0], status="warning", found="is skipped", remedy=fault)
    for host in up:
        yield _host(host, settings)
    for warning in differences({host.name: HostSetup(host.facts, "", "", {}) for host in up}):
        yield Finding(check="versions", status="warning", found=warning, remedy="Choose one environment in `setup`.")
    try:
        found = network.find(up, settings.subnet)
        yield Finding(check="network", found=", ".join(f"{each.address.ip} ({each.name})" for each in found.values()))
    except TrainerError as error:
        yield Finding(check="network", status="failed", found="the hosts do not reach each other", remedy=str(error))
    if (settings.output_root or "").startswith("/"):
        yield _shared_disk(up, str(settings.output_root))


def _host(host: Host, settings: SSHSettings) -> Finding:
    facts, health, remedies = host.facts, host.call(Facts.health), []
    parts = [f"Python {facts.python_version}", f"torch {facts.torch_version}" if facts.torch_version else "no torch"]
    parts += [f"{len(provisioning.gpus_on(host))} GPUs", f"{health['free'] / 2**30:.0f} GiB free"]
    if has_engine := containers.find_socket(host, settings.container):
        try:
            parts.append(containers.api_of(host, settings.container).name)
        except TrainerError as error:
            remedies.append(f"Jobs cannot have an image: {error}.")
    if not facts.torch_version:
        image = ", name an `image`" if has_engine else ""
        remedies.append(f"For PyTorch jobs, activate an environment in `setup`{image}, or put torch in `packages`.")
    if health["free"] < LITTLE_SPACE:
        remedies.append("Set PREFECT_TRAINER_HOME to a larger disk, in `setup`.")
    if health["logout_kills"]:
        remedies.append("systemd kills a user's processes at logout, so a job there ends when its connection drops.")
    status = "warning" if remedies else "ok"
    return Finding(check=host.name, status=status, found=", ".join(parts), remedy=" ".join(remedies) or None)


def _shared_disk(up: list[Host], root: str) -> Finding:
    probe = f"{root}/.prefect-trainer-probe-{secrets.token_hex(4)}"
    try:
        up[0].call(Caches.make_folder, folder=probe, tree={})
        try:
            blind = [
                each.name for each in up if None in each.call(Outputs.look_for, paths=[probe], timeout=TIME_TO_SHOW)
            ]
        finally:
            up[0].call(Outputs.remove, folder=probe)
    except TrainerError as error:
        return Finding(check="output_root", status="failed", found=f"{root} cannot be written", remedy=str(error))
    if blind:
        found, remedy = f"{', '.join(blind)} do not see {root} of {up[0].name}", "Name a shared disk, or none."
        return Finding(check="output_root", status="failed", found=found, remedy=remedy)
    return Finding(check="output_root", found=f"all hosts share {root}")
