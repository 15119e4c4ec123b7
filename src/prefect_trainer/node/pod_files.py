"""Putting a job's code and inputs in place in a pod."""

from __future__ import annotations

import fcntl
import importlib.util
import shutil
import zipfile
from pathlib import Path

from prefect_trainer.node import fetch, workdir
from prefect_trainer.node.pod_order import CACHE, READ_ONLY, SCRATCH, CannotSetUp, Order
from prefect_trainer.node.pod_packages import before, pip, run, say
from prefect_trainer.node.text import Masker


def write_code(files: zipfile.ZipFile, order: Order, output: Path) -> None:
    (output / workdir.OUR_FOLDER).mkdir(exist_ok=True)
    with (output / workdir.OUR_FOLDER / "code.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            workdir.write_code(output, order["code"], lambda name, path: _extract(files, f"work/{name}", path))
        except workdir.LinksOut as error:
            raise CannotSetUp(str(error)) from None


def place_input(name: str, files: zipfile.ZipFile, order: Order, work: Path, mask: Masker) -> str:
    """Gives the path that the job is told."""
    source = order["inputs"][name]
    return _link_input(name, _fetch(name, source, order, mask) if "://" in source else _unpack(files, source), work)


def _extract(files: zipfile.ZipFile, name: str, path: Path) -> None:
    with files.open(name) as source, path.open("wb") as target:
        shutil.copyfileobj(source, target)
    if files.getinfo(name).external_attr >> 16 & 0o100:
        path.chmod(path.stat().st_mode | 0o111)


def _fetch(name: str, source: str, order: Order, mask: Masker) -> Path:
    """Pods that share the claim take turns, so one downloads and the rest find it there."""
    module, clients = fetch.NEEDS[source.partition("://")[0]][0], Path(SCRATCH, "clients")
    importlib.invalidate_caches()
    if not importlib.util.find_spec(module) and not (clients / module).exists():
        pip(f"inputs.{name}", order["clients"][module], ["--target", str(clients / module)], order, mask)

    def show(line: str) -> None:
        if not line.startswith(CACHE):
            say(mask(f"Input {name} ({source}): {line}"))

    env = {"PYTHONPATH": before(f"{SCRATCH}/node:{clients / module}", "PYTHONPATH")}
    env |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_OFFLINE": "0"}  # a job's own `offline` is about its training
    code, said = run(["-m", fetch.__name__, source, f"{CACHE}/inputs"], env, show)
    if code:
        cause = said[-1] if said else f"exit code {code}"
        raise CannotSetUp(f"inputs.{name}: {source}: {cause}", code == fetch.PASSING_FAULT)
    return Path(said[-1])


def _unpack(files: zipfile.ZipFile, source: str) -> Path:
    for name in files.namelist():
        if name == source or name.startswith(f"{source}/"):
            Path(SCRATCH, name.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
            if not name.endswith("/"):
                _extract(files, name, Path(SCRATCH, name))
    return Path(SCRATCH, source)


def _link_input(name: str, found: Path, work: Path) -> str:
    """`work` is shared, so its link leads to a place of each pod's own. A single file lies in a folder."""
    own, shared = Path(SCRATCH, "links", name), work / name
    own.parent.mkdir(exist_ok=True)
    own.symlink_to(READ_ONLY / (found.parent if found.is_file() else found).relative_to("/trainer"))
    try:
        shared.symlink_to(own)
    except FileExistsError:
        if not shared.is_symlink() or shared.readlink() != own:
            raise CannotSetUp(f"inputs.{name}: the output already holds work/{name}. Rename one of them.") from None
    return str(shared / found.name if found.is_file() else shared)
