"""The output folder in volumes, for an engine that cannot see our files: copied there first, and back at the end."""

from __future__ import annotations

import tarfile
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from prefect_trainer.engines.base import Launch
from prefect_trainer.engines.container.images import Image
from prefect_trainer.engines.container.storage import OUTPUT, WORK
from prefect_trainer.engines.container.unpacking import Unpacker
from prefect_trainer.local.waiting import Progress, patiently
from prefect_trainer.node.workdir import OUR_FOLDER
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import SetupError
from prefect_trainer.spec.labels import Label
from prefect_trainer.spec.mounts import Mount
from prefect_trainer.transports.containers.api import Api, Refused
from prefect_trainer.transports.containers.helpers import helper_spec

_OPEN_TO_GROUP = "import os, sys\nfor path in sys.argv[1:]: os.chmod(path, 0o775)"
_WARNINGS = 10


def mounts(launch: Launch) -> list[Mount]:
    inputs = (_volume(launch.plan, f"input-{name}", f"{WORK}/{name}", readonly=True) for name in launch.inputs)
    return [*_outputs(launch.plan), *inputs]


def requests(launch: Launch) -> list[dict[str, Any]]:
    return [{"Name": mount.src, "Labels": launch.labels | {Label.PART: "volume"}} for mount in mounts(launch)]


def fill(api: Api, launch: Launch, image: Image, for_another_user: bool, progress: Progress) -> None:
    plan = launch.plan
    for request in requests(launch):
        try:
            api.call("POST", "/volumes/create", request)
        except Refused as error:
            if not error.name_taken:
                raise
    inputs = {name: _volume(plan, f"input-{name}", f"/trainer/inputs/{name}") for name in launch.inputs}
    spec = helper_spec(image.id, [*image.python, "-I", "-c", _OPEN_TO_GROUP, OUTPUT, WORK], launch.labels)
    spec.mounts = [*_outputs(plan), *inputs.values()]
    spec.workdir, spec.env = image.workdir, image.env
    carrier = api.create(spec)

    def upload() -> None:
        send = partial(_upload, api, carrier, for_another_user)
        others = [path for path in plan.local_output.iterdir() if path.name not in ("work", OUR_FOLDER)]
        send(OUTPUT, plan.local_output, [*others, plan.bundle])
        send(WORK, plan.work, [path for path in plan.work.iterdir() if path.name not in inputs])
        for name, path in launch.inputs.items():
            root, paths = (path, list(path.iterdir())) if path.is_dir() else (path.parent, [path])
            send(inputs[name].dst, root, paths, follow_links=True)

    try:
        patiently(upload, progress)
        if for_another_user:
            api.start(carrier)
            api.wait(carrier)
    except OSError as error:
        raise SetupError(f"output: the files could not be copied to {api.name}: {error}") from None
    finally:
        api.remove(carrier)


def copy_back(api: Api, plan: Plan, image: str) -> list[str]:
    """Returns warnings."""
    if not {mount.src for mount in _outputs(plan)} <= set(api.volumes(f"{Label.JOB}={plan.id}")):
        return [f"The job's volumes were removed from {api.name}, so its files could not be copied back."]
    spec = helper_spec(image, ["true"], {Label.JOB: plan.id})
    spec.mounts = _outputs(plan)
    unpacker = Unpacker(plan.local_output, {OUTPUT: "", WORK: "work"})
    carrier = api.create(spec)
    try:
        for source, leave_out in ((OUTPUT, (OUR_FOLDER, "work")), (WORK, tuple(plan.inputs))):
            # All of it first, so that a dropped connection leaves no half of a checkpoint.
            with tempfile.TemporaryFile(dir=plan.folder) as archive:
                archive.writelines(api.download(carrier, source))
                archive.seek(0)
                unpacker.unpack(archive, source, leave_out)
    finally:
        api.remove(carrier)
    skipped = unpacker.finish()
    more = [f"{len(skipped) - _WARNINGS} more"] if skipped[_WARNINGS:] else []
    return [f"Not copied back: {reason}" for reason in skipped[:_WARNINGS] + more]


def _volume(plan: Plan, name: str, target: str, readonly: bool = False) -> Mount:
    return Mount(type="volume", src=f"{plan.id}-{name}", dst=target, readonly=readonly, nocopy=True)


def _outputs(plan: Plan) -> list[Mount]:
    return [_volume(plan, "output", OUTPUT), _volume(plan, "work", WORK)]


def _upload(
    api: Api, carrier: str, to_group: bool, target: str, root: Path, paths: list[Path], follow_links: bool = False
) -> None:
    def as_root(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "root", "root"
        entry.mode |= (entry.mode >> 3) & 0o070 if to_group else 0
        return None if entry.isdev() else entry

    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w", dereference=follow_links) as tar:
            for path in paths:
                tar.add(path, str(path.relative_to(root)), filter=as_root)
            if target == OUTPUT:  # Podman cannot mount one volume in two places
                link = tarfile.TarInfo("work")
                link.type, link.linkname = tarfile.SYMTYPE, WORK
                tar.addfile(link)
        api.upload(carrier, target, archive, tar.offset)
