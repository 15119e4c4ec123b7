"""How the output folder reaches containers, and who owns what they write.

It is bind-mounted where the engine shares our files. Otherwise it is copied into volumes, and back at the end.
"""

from __future__ import annotations

import os
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from prefect_trainer.engines.base import Label, Launch
from prefect_trainer.engines.container.api import Api, Refused
from prefect_trainer.engines.container.helpers import helper_spec, run_once
from prefect_trainer.engines.inputs import input_paths
from prefect_trainer.planning.plan import OUR_FOLDER, Plan
from prefect_trainer.spec.errors import SetupError
from prefect_trainer.spec.mounts import Mount

OUTPUT = "/trainer/output"
WORK = "/workspace"


def bundle_path(plan: Plan) -> str:
    return f"{OUTPUT}/{plan.bundle.relative_to(plan.local_output)}"


def may_share_files(api: Api) -> bool:
    """A rootless engine of another user cannot write to our folders, nor one that remaps users."""
    path = api.address.removeprefix("unix://")
    if path == api.address or api.facts.remapped:
        return False
    return not api.facts.rootless or os.stat(path).st_uid == os.getuid()


def own_user(api: Api) -> str:
    """Who we are inside a container."""
    return "0:0" if api.facts.rootless else f"{os.getuid()}:{os.getgid()}"


def bind_mounts(api: Api, launch: Launch) -> list[Mount]:
    plan = launch.plan

    def bind(source: Path | str, target: str, readonly: bool = False, ours: bool = True) -> Mount:
        relabel = ours and api.facts.selinux
        return Mount(type="bind", src=str(source), dst=target, readonly=readonly, relabel="z" if relabel else None)

    places = input_paths(launch.inputs, WORK)
    return [
        bind(plan.local_output, OUTPUT),
        # The record says what gets launched and mounted, so a job must not be able to rewrite it.
        bind(plan.folder.parent, f"{OUTPUT}/{OUR_FOLDER}", readonly=True),
        bind(plan.work, WORK),
        *(bind(path, places[name], True, ours="://" in plan.inputs[name]) for name, path in launch.inputs.items()),
    ]


def prepare_binds(launch: Launch, mounts: list[Mount], for_another_user: bool) -> None:
    """Make the mount points ourselves, or the engine would leave them owned by root."""
    plan = launch.plan
    if plan.work.is_symlink():
        raise SetupError(f"output: {plan.work} has been replaced by a link. Remove it.")
    for mount in mounts:
        if PurePosixPath(mount.dst).is_relative_to(WORK) and mount.dst != WORK:
            point = plan.work / PurePosixPath(mount.dst).relative_to(WORK)
            for path in (*reversed(point.parents), point):
                if path.is_relative_to(plan.work) and path.is_symlink():
                    path.unlink()  # left by a run on the process backend
            is_file = mount.type == "bind" and os.path.isfile(mount.src)
            (point.parent if is_file else point).mkdir(parents=True, exist_ok=True)
            if is_file:
                point.touch()
    if for_another_user:
        trees = (plan.work, plan.local_output / "checkpoints", plan.bundle)
        inside = (path for tree in trees if not tree.is_symlink() for path in tree.rglob("*"))
        for path in (plan.local_output, plan.folder.parent, plan.folder, *trees, *inside):
            if not path.is_symlink():
                with suppress(FileNotFoundError, PermissionError):  # what is not ours is that user's already
                    path.chmod(path.stat().st_mode | (0o070 if path.is_dir() else 0o060))


def volume_mounts(launch: Launch) -> list[Mount]:
    job_id = launch.plan.id
    inputs = (Mount(type="volume", src=f"{job_id}-input-{n}", dst=f"{WORK}/{n}", readonly=True) for n in launch.inputs)
    return [*_output_volumes(job_id), *inputs]


def fill_volumes(api: Api, launch: Launch, image: str, for_another_user: bool) -> None:
    plan = launch.plan
    inputs = {name: f"/trainer/inputs/{name}" for name in launch.inputs}
    mounts = _output_volumes(plan.id)
    mounts += [Mount(type="volume", src=f"{plan.id}-input-{name}", dst=path) for name, path in inputs.items()]
    for mount in mounts:
        with suppress(Refused):  # it exists; any other fault shows in the next call
            api.call("POST", "/volumes/create", {"Name": mount.src, "Labels": launch.labels | {Label.PART: "volume"}})
    spec = helper_spec(image, ["chmod", "-R", "g+rwX", *(mount.dst for mount in mounts)], launch.labels)
    spec.mounts = mounts
    carrier = api.create(spec)
    try:
        others = [path for path in plan.local_output.iterdir() if path.name not in ("work", OUR_FOLDER)]
        _upload(api, carrier, OUTPUT, plan.local_output, [*others, plan.bundle])
        _upload(api, carrier, mounts[1].dst, plan.work, [p for p in plan.work.iterdir() if p.name not in inputs])
        for name, path in launch.inputs.items():
            root, paths = (path, list(path.iterdir())) if path.is_dir() else (path.parent, [path])
            _upload(api, carrier, inputs[name], root, paths, follow_links=True)
        if for_another_user:
            api.start(carrier)
            api.wait(carrier)
    finally:
        api.remove(carrier)


def collect(api: Api, plan: Plan, memo: dict[str, Any]) -> list[str]:
    labels = {Label.JOB: plan.id}
    if memo.get("volumes") == "filled":
        return _copy_back(api, plan, memo["image"], labels)
    for user, image in memo.get("other_users", {}).items():
        argv = [
            "find",
            OUTPUT,
            "-xdev",
            "-user",
            user.partition(":")[0],
            "-exec",
            "chown",
            "-h",
            own_user(api),
            "{}",
            "+",
        ]
        spec = helper_spec(image, argv, labels)
        spec.mounts = [Mount(type="bind", src=str(plan.local_output), dst=OUTPUT)]
        code, output = run_once(api, spec)
        if code:
            return [f"Files in {plan.output} may still belong to the container's user {user}: {output.strip()}"]
    return []


def _output_volumes(job_id: str) -> list[Mount]:
    return [
        Mount(type="volume", src=f"{job_id}-output", dst=OUTPUT),
        Mount(type="volume", src=f"{job_id}-work", dst=WORK),
    ]


def _upload(api: Api, carrier: str, target: str, root: Path, paths: list[Path], follow_links: bool = False) -> None:
    def as_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        return entry.replace(uid=0, gid=0, uname="root", gname="root", deep=False)

    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w", dereference=follow_links) as tar:
            for path in paths:
                tar.add(path, str(path.relative_to(root)), filter=as_root)
            if target == OUTPUT:  # Podman cannot mount one volume in two places
                link = tarfile.TarInfo("work")
                link.type, link.linkname = tarfile.SYMTYPE, WORK
                tar.addfile(link)
        archive.seek(0)
        api.upload(carrier, target, archive)


def _copy_back(api: Api, plan: Plan, image: str, labels: dict[str, str]) -> list[str]:
    if not {mount.src for mount in _output_volumes(plan.id)} <= set(api.volumes(f"{Label.JOB}={plan.id}")):
        return [f"The job's volumes were removed from {api.name}, so its files could not be copied back."]
    spec = helper_spec(image, ["true"], labels)
    spec.mounts = _output_volumes(plan.id)
    carrier = api.create(spec)
    try:
        skipped = _download(api, carrier, OUTPUT, plan.local_output, (OUR_FOLDER, "work"))
        skipped += _download(api, carrier, WORK, plan.work, tuple(plan.inputs))
    finally:
        api.remove(carrier)
    return [f"Not copied back: {reason}" for reason in skipped]


def _download(api: Api, carrier: str, source: str, target: Path, leave_out: tuple[str, ...]) -> list[str]:
    """The archive is the job's, so nothing in it may land outside `target` or in our own folder."""
    skipped = []

    def inside(name: str) -> str:
        return name.lstrip("/").partition("/")[2]

    def admit(entry: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        link = inside(entry.linkname) if entry.islnk() else entry.linkname
        entry = entry.replace(name=inside(entry.name), linkname=link, deep=False)
        places = [entry.name, link] if entry.islnk() else [entry.name]
        landing = [os.path.relpath(os.path.realpath(target / name), target.resolve()) for name in places]
        if not entry.name or any(place.partition("/")[0] in leave_out for place in landing):
            return None
        try:
            return tarfile.data_filter(entry, folder)
        except tarfile.FilterError as error:
            skipped.append(str(error))
            return None

    with tempfile.TemporaryFile(dir=target) as archive:
        archive.writelines(api.download(carrier, source))
        archive.seek(0)
        with tarfile.open(fileobj=archive) as tar:
            tar.extractall(target, filter=admit)
    return skipped
