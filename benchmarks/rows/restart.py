import os
import subprocess
import sys
import sysconfig
import tempfile
from functools import partial
from statistics import median

from benchmarks.bench import ENV, PROGRAMS, ROOT, Bench, WrongResult, check_sum, printed
from benchmarks.figures import interleaved, spread, table, verdict
from prefect_trainer import Client

HEALTHY = "5.5"  # seconds before the kill
TORCHRUN, OURS, PRELOAD = "`torchrun --max-restarts`", "ours", "ours, `preload: [torch]`"
FLAGS = ("--standalone", "--nproc-per-node=2", "--max-restarts=1")
PEER_ENV = ENV | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
RAY = ROOT / ".cache/peers/ray"
# Ray listens on every interface.
OFFLINE = (
    "unshare",
    "--map-root-user",
    "--net",
    "--uts",
    "sh",
    "-c",
    'ip link set lo up && hostname localhost && exec "$@"',
    "sh",
)


def _ours(bench: Bench, engine: str, **fields: object) -> str:
    fields |= {"processes_per_node": 2, "retries": 1, "timeout": 120}
    job = bench.job("ddp.py", "torch-distributed", 1, "${TRAINER_OUTPUT_DIR}", HEALTHY, **fields)
    client = bench.client() if engine == "Docker" else Client("process")
    result = client.run(job if engine == "Docker" else job.model_copy(update={"image": None}))
    return "\n".join(line.text for line in client.logs(result.id))


def _in_docker(bench: Bench) -> str:
    flags = ["--rm", "--network=none", "--hostname=localhost", f"--volume={PROGRAMS}:/programs:ro"]
    flags += [f"--env={name}={value}" for name, value in PEER_ENV.items()]
    return bench.docker("run", *flags, bench.torch_image, "torchrun", *FLAGS, "/programs/ddp.py", "/tmp", HEALTHY)


def _here(bench: Bench, *argv: object, packages: str = "") -> str:
    env = os.environ | PEER_ENV | {"PYTHONPATH": os.pathsep.join(filter(None, [packages, str(PROGRAMS)]))}
    folder = tempfile.mkdtemp(dir=bench.folder)
    done = subprocess.run([*argv, folder, HEALTHY], env=env, cwd=folder, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise WrongResult(done.stderr[-3000:])
    return done.stdout


def _ray(bench: Bench) -> str:
    """With its own packages, and then our torch."""
    own = next(RAY.glob("lib/*/site-packages"))
    packages = f"{own}{os.pathsep}{sysconfig.get_path('purelib')}"
    return _here(bench, *OFFLINE, RAY / "bin/python", ROOT / "benchmarks/peers/with_ray.py", packages=packages)


def _away(launch) -> float:
    check_sum(output := launch(), 2)
    return max(printed("away", output))


def run(bench: Bench) -> None:
    torchrun = {"Docker": partial(_in_docker, bench)}
    torchrun["processes"] = partial(
        _here, bench, sys.executable, "-m", "torch.distributed.run", *FLAGS, PROGRAMS / "ddp.py"
    )
    rows, rounds = [], bench.rounds(3)
    for engine in ("processes", "Docker"):
        launchers = {TORCHRUN: torchrun[engine], OURS: partial(_ours, bench, engine)}
        launchers[PRELOAD] = partial(_ours, bench, engine, preload=["torch"])
        if engine == "processes" and not bench.small and RAY.exists():
            launchers["Ray Train"] = partial(_ray, bench)
        samples = interleaved({name: partial(_away, launch) for name, launch in launchers.items()}, rounds)
        for name, values in samples.items():
            ratio, limit = median(values) / median(samples[TORCHRUN]), {OURS: 1.05, PRELOAD: 0.2}.get(name)
            target = (f"at most {limit} x", verdict(ratio <= limit)) if limit else ("", "")
            rows.append((engine, name, spread(values), f"{ratio:.2f}", *target))
    header = ("on", "launcher", "seconds", "x torchrun", "target", "result")
    table("A rank's SIGKILL to the next step", rounds, header, rows, "One node of 2 ranks; DDP with an optimizer.")
