"""The output folder as a bind mount, where the engine shares our files, and who owns what nodes write there."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from prefect_trainer.engines.base import Launch
from prefect_trainer.engines.container.images import Image
from prefect_trainer.engines.inputs import input_paths
from prefect_trainer.local.home import write_whole
from prefect_trainer.node.workdir import OUR_FOLDER
from prefect_trainer.planning.plan import Plan
from prefect_trainer.spec.errors import SetupError
from prefect_trainer.spec.labels import Label
from prefect_trainer.spec.mounts import Mount
from prefect_trainer.transports.containers.api import Api, Refused
from prefect_trainer.transports.containers.helpers import helper_spec, run_once

OUTPUT = "/trainer/output"
WORK = "/workspace"
_LENT = "lent.json"
_HAND_BACK = """
import os, pwd, sys
root, user, owner = sys.argv[1:]
uid = int(user) if user.isdigit() else pwd.getpwnam(user).pw_uid
for folder, folders, files in os.walk(root):
    for path in (os.path.join(folder, name) for name in folders + files):
        if os.lstat(path).st_uid == uid:
            os.lchown(path, *map(int, owner.split(":")))
"""


def bundle_path(plan: Plan) -> str:
    return f"{OUTPUT}/{plan.bundle.relative_to(plan.local_output)}"


def may_share_files(api: Api) -> bool:
    """A rootless engine of another user cannot write to our folders, nor one that remaps users."""
    if api.socket_owner is None or api.facts.remapped:
        return False
    return not api.facts.rootless or api.socket_owner == os.getuid()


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


def check_work(plan: Plan) -> None:
    """The engine would follow a link, and give the next attempt whatever the last one pointed it at."""
    if plan.work.is_symlink():
        raise SetupError(f"output: {plan.work} has been replaced by a link. Remove it.")
    plan.work.mkdir(exist_ok=True)


def make_mount_points(plan: Plan, mounts: list[Mount]) -> None:
    """Or the engine would make them, and leave them owned by root."""
    for mount in mounts:
        if PurePosixPath(mount.dst).is_relative_to(WORK) and mount.dst != WORK:
            point = plan.work / PurePosixPath(mount.dst).relative_to(WORK)
            for path in (*reversed(point.parents), point):
                if path.is_relative_to(plan.work) and path.is_symlink():
                    path.unlink()  # left by a run on the process backend
            is_file = mount.type == "bind" and os.path.isfile(mount.src)
            try:
                (point.parent if is_file else point).mkdir(parents=True, exist_ok=True)
                if not point.exists():
                    point.touch()
            except OSError as error:
                raise SetupError(f"mounts: {mount.dst} cannot be made: {error}") from None


def lend(plan: Plan) -> None:
    """Let another user, who is given our group, write in the output. What was changed is noted for `take_back`."""
    lent = _lent(plan)
    readable = {plan.folder.parent, plan.folder, *_tree(plan.bundle)}
    for path in (*readable, *_tree(plan.local_output, plan.folder.parent)):
        with suppress(FileNotFoundError, PermissionError):  # what is not ours is that user's already
            mode = path.stat().st_mode
            if added := (mode >> 3) & (0o050 if path in readable else 0o070) & ~mode:
                path.chmod(mode | added)
                lent[str(path.relative_to(plan.local_output))] = added
    write_whole(plan.folder / _LENT, json.dumps({"format": 1, "modes": lent}))


def take_back(api: Api, plan: Plan, users: dict[str, Image]) -> list[str]:
    """`users` has the image of each. Returns warnings."""
    warnings = []
    for user, image in users.items():
        argv = [*image.python, "-I", "-c", _HAND_BACK, OUTPUT, user.partition(":")[0], own_user(api)]
        spec = helper_spec(image.id, argv, {Label.JOB: plan.id})
        spec.workdir, spec.env = image.workdir, image.env
        spec.mounts = [Mount(type="bind", src=str(plan.local_output), dst=OUTPUT)]
        try:
            code, output = run_once(api, spec)
        except Refused as error:
            code, output = 1, str(error)
        if code:
            cause = output.strip().rpartition("\n")[2]
            warnings.append(f"Files in {plan.output} may still belong to the container's user {user}: {cause}")
    root = plan.local_output.resolve()
    for name, added in _lent(plan).items():
        with suppress(OSError):
            if os.path.realpath(path := root / name) == str(path):
                path.chmod(stat.S_IMODE(path.stat().st_mode) & ~added)
    (plan.folder / _LENT).unlink(missing_ok=True)
    return warnings


def _lent(plan: Plan) -> dict[str, int]:
    path = plan.folder / _LENT
    return dict(json.loads(path.read_bytes())["modes"]) if path.exists() else {}


def _tree(root: Path, leave_out: Path | None = None) -> Iterator[Path]:
    """Without links."""
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if Path(folder, name) != leave_out]
        yield Path(folder)
        yield from (path for name in files if not (path := Path(folder, name)).is_symlink())
