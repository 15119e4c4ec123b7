"""What a pod does before it becomes a node: it puts code, packages and inputs in place. Other engines do so outside."""

from __future__ import annotations

import fcntl
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from prefect_trainer.node import checkpoints, machine, supervisor
from prefect_trainer.node.protocol import SPEC, Exit, FrameWriter, NodeSpec, Outcome
from prefect_trainer.node.text import Masker

SHIPPED = "/trainer/shipped"
SCRATCH = "/trainer/scratch"
CACHE = "/trainer/cache"
READ_ONLY = "/trainer/read-only"  # `scratch` and `cache` once more, for inputs
ORDER = "order.json"
PASSING_PIP_FAULT = re.compile(
    r"ReadTimeoutError|IncompleteRead|Connection reset|too many 5\d\d|HTTP error (429|5\d\d)"
)


class Order(TypedDict):
    format: int
    output: str  # as users are told it
    resume: bool
    launched_at: float | None  # by the cluster's clock; None for a job that first waits in a queue
    code: dict[str, str]  # name to digest
    pip: list[str]  # Python's arguments, up to the file of requirements
    pip_env: dict[str, str]
    clients: dict[str, list[str]]  # the requirements that bring a module which fetches inputs
    requirements: list[str]
    inputs: dict[str, str]  # name to URL, or to a path in the archive


class CannotSetUp(Exception):
    def __init__(self, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing


def main(archive: Path) -> None:
    spec: NodeSpec = json.loads(os.environ[SPEC])
    mask = Masker(os.environ.get(name, "") for name in spec["secrets"])
    signal.signal(signal.SIGTERM, lambda *_: _leave("stopped"))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    machine.give_user_a_home(Path(SCRATCH, "home"))
    try:
        with zipfile.ZipFile(archive) as files:
            order: Order = json.loads(files.read(ORDER))
            _check_output(Path(spec["output"]), spec["job"], order)
            _write_code(files, order, Path(spec["output"]))
            if order["requirements"]:
                _install(order, mask)
            for name, source in order["inputs"].items():
                found = _fetch(name, source, order, mask) if "://" in source else _unpack(files, source)
                spec["inputs"][name] = _link_input(name, found, Path(spec["work"]))
        archive.unlink()
    except CannotSetUp as error:
        _leave("setup", mask(str(error)), error.passing)
    except OSError as error:
        advice = " A user other than root needs securityContext.fsGroup in `pod_patch`."
        _leave("setup", f"its files could not be written: {error}.{advice * isinstance(error, PermissionError)}")
    if spec["time_left"] is not None:
        # Pulling and installing count toward the deadline. A pod's volumes are made as soon as it has a machine.
        began = order["launched_at"] or os.path.getmtime(SHIPPED)
        spec["time_left"] = max(spec["time_left"] - max(time.time() - began, 0), 0.001)
    os.environ[SPEC] = json.dumps(spec)
    supervisor.main()


def _leave(outcome: Outcome, message: str = "", passing: bool = False) -> None:
    state: Exit = {
        "exit_code": 1,
        "outcome": outcome,
        "message": message,
        "passing": passing,
        "signalled": outcome == "stopped",
        "faults": [],
        "values": [],
        "metrics": {},
        "checkpoint": None,
        "stacks": "",
    }
    # A stream of its own: the signal may have come in the middle of a print.
    frames = FrameWriter(open(1, "wb", closefd=False))  # noqa: SIM115
    frames.write("exit", **state)
    frames.flush()
    os._exit(1)


def _check_output(output: Path, job_id: str, order: Order) -> None:
    writers = {job for job, _ in checkpoints.complete(output).values()} - {checkpoints.job_tag(job_id)}
    if writers and not order["resume"]:
        raise CannotSetUp(
            f"output: {order['output']} holds another job's checkpoints. "
            "Set `resume: true` to go on from them, or choose another folder."
        )


def _write_code(files: zipfile.ZipFile, order: Order, output: Path) -> None:
    """The first pod to come does it. A file whose source has not changed stays as the job left it."""
    work, ours = output / "work", output / "prefect-trainer"
    ours.mkdir(exist_ok=True)
    with (ours / "code.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        manifest = ours / "code.json"
        before = json.loads(manifest.read_bytes())["files"] if manifest.exists() else {}
        for name, digest in order["code"].items():
            path = work / name
            if before.get(name) == digest and path.exists():
                continue
            if not path.parent.resolve().is_relative_to(work):
                raise CannotSetUp(f"output: the folder of work/{name} links out of the working directory. Remove it.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            _extract(files, f"work/{name}", path)
        partial = ours / "code.partial"
        partial.write_text(json.dumps({"format": 1, "files": order["code"]}))
        partial.replace(manifest)


def _extract(files: zipfile.ZipFile, name: str, path: Path) -> None:
    with files.open(name) as source, path.open("wb") as target:
        shutil.copyfileobj(source, target)
    if files.getinfo(name).external_attr >> 16 & 0o100:
        path.chmod(path.stat().st_mode | 0o111)


def _run(argv: list[str], env: dict[str, str], show: Callable[[str], None]) -> tuple[int, list[str]]:
    lines: deque[str] = deque(maxlen=15)
    with subprocess.Popen(
        [sys.executable, *argv],
        env={**os.environ, **env},
        cwd=SCRATCH,  # where no module of the job's can shadow the program
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            lines.append(line.rstrip())
            show(lines[-1])
    return process.returncode, list(lines)


def _pip(field: str, lines: list[str], options: list[str], order: Order, mask: Masker) -> None:
    env = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore", "PIP_CACHE_DIR": f"{CACHE}/pip"}
    with tempfile.NamedTemporaryFile("w", dir=SCRATCH) as file:
        print(*lines, sep="\n", file=file, flush=True)
        code, said = _run(
            [*order["pip"], file.name, *options], env | order["pip_env"], lambda line: _say(mask(f"pip: {line}"))
        )
    if code:
        output = "\n".join(said)
        raise CannotSetUp(f"{field}: pip failed:\n{output}", bool(PASSING_PIP_FAULT.search(output)))


def _install(order: Order, mask: Masker) -> None:
    """Into the image's own environment if we may write there, and else beside it."""
    base, options = f"{SCRATCH}/packages", []
    if not os.access(sysconfig.get_path("purelib"), os.W_OK):
        os.environ["PATH"] = _before(f"{base}/bin", "PATH")
        if sys.prefix == sys.base_prefix:
            options, os.environ["PYTHONUSERBASE"] = ["--user"], base
        else:  # a virtual environment has no user site
            options, os.environ["PYTHONPATH"] = ["--target", base], _before(base, "PYTHONPATH")
    _pip("packages", order["requirements"], options, order, mask)


def _fetch(name: str, source: str, order: Order, mask: Masker) -> Path:
    """Pods that share the claim take turns, so one downloads and the rest find it there."""
    from prefect_trainer.node import fetch

    module, clients = fetch.NEEDS[source.partition("://")[0]][0], Path(SCRATCH, "clients")
    importlib.invalidate_caches()
    if not importlib.util.find_spec(module) and not (clients / module).exists():
        _pip(f"inputs.{name}", order["clients"][module], ["--target", str(clients / module)], order, mask)

    def show(line: str) -> None:
        if not line.startswith(CACHE):
            _say(mask(f"Input {name} ({source}): {line}"))

    env = {"PYTHONPATH": _before(f"{SCRATCH}/node:{clients / module}", "PYTHONPATH")}
    env |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_OFFLINE": "0"}  # a job's own `offline` is about its training
    code, said = _run(["-m", fetch.__name__, source, f"{CACHE}/inputs"], env, show)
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


def _before(path: str, variable: str) -> str:
    return os.pathsep.join(filter(None, [path, os.environ.get(variable)]))


def _say(line: str) -> None:
    print(line, flush=True)
