"""It needs the tests' three machines; see tests/support/hosts.py."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.bench import ENV, PROGRAMS, Bench, checked_seconds, use_test_support
from benchmarks.figures import compare, interleaved
from prefect_trainer import Client, Job

OURS, HAND = "ours", "parallel `ssh` and torchrun"
EXPORTS = " ".join(f"{name}={value}" for name, value in ENV.items())


def ssh(host: str, command: str, given: str = "") -> str:
    return subprocess.run(["ssh", host, command], input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def timed(launch) -> tuple[float, str]:
    began = time.perf_counter()
    output = launch()
    return time.perf_counter() - began, output


def ours(backend: object, nodes: int) -> tuple[float, str]:
    client, job = Client(backend), Job(script=PROGRAMS / "all_reduce.py", nodes=nodes, env=ENV)
    began = time.perf_counter()
    result = client.run(job)
    return time.perf_counter() - began, "\n".join(line.text for line in client.logs(result.id))


def run(bench: Bench) -> None:
    use_test_support(bench)
    from support import hosts

    names, backend = hosts.names(), hosts.HostSite("ssh").backend.model_copy(update={"output_root": None})
    for host in names:
        ssh(host, "cat > all_reduce.py", (PROGRAMS / "all_reduce.py").read_text())
    head = ssh(names[0], "hostname").strip()

    def node(number: int) -> str:
        flags = f"--nnodes={len(names)} --node-rank={number} --master-addr={head}"
        return ssh(names[number], f"{hosts.SETUP[0]}; {EXPORTS} torchrun {flags} all_reduce.py")

    def by_hand() -> str:
        with ThreadPoolExecutor(len(names)) as pool:
            return "".join(pool.map(node, range(len(names))))

    launchers = {OURS: partial(ours, backend, len(names)), HAND: partial(timed, by_hand)}
    launchers[OURS]()  # so the code is there for both
    samples = interleaved(
        {name: partial(checked_seconds, each, len(names)) for name, each in launchers.items()}, bench.rounds(3)
    )
    compare("Submit to cleaned up on 3 hosts, over SSH", samples, [(OURS, HAND, 1.1)])
