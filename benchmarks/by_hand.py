"""The job with `docker run` alone: a network, every node at once and removed as it exits, and no polling."""

import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack

from benchmarks.bench import ENV, PROGRAMS, Bench, WrongResult

PORT = 29500
_EACH_RANK = """
n=$1; shift; pids=
for i in $(seq 0 $((n - 1))); do RANK=$((NODE * n + i)) LOCAL_RANK=$i "$@" & pids="$pids $!"; done
for pid in $pids; do wait "$pid" || exit; done
"""


def torchrun(bench: Bench, program: str, nodes: int, processes: int, *args: object) -> tuple[float, str]:
    def words(node: int, head: str) -> list[object]:
        flags = [f"--nnodes={nodes}", f"--nproc-per-node={processes}", f"--node-rank={node}"]
        flags += [f"--master-addr={head}", f"--master-port={PORT}"]
        return [bench.torch_image, "torchrun", *flags, program, *args]

    return _run(bench, nodes, words)


def floor(bench: Bench, image: str, program: str, nodes: int, processes: int, *args: object) -> tuple[float, str]:
    """No launcher: each rank is given its variables."""

    def words(node: int, head: str) -> list[object]:
        env = {"MASTER_ADDR": head, "MASTER_PORT": PORT, "WORLD_SIZE": nodes * processes, "NODE": node, "RANK": node}
        shell = ["sh", "-c", _EACH_RANK, "sh", processes] if processes > 1 else []
        return [*_flags(env), image, *shell, "python3", program, *args]

    return _run(bench, nodes, words)


def _flags(env: dict[str, object]) -> list[str]:
    return [f"--env={name}={value}" for name, value in env.items()]


def _run(bench: Bench, nodes: int, words) -> tuple[float, str]:
    """Seconds from the first command to cleaned up, and the output."""
    name = f"bench-{uuid.uuid4().hex[:10]}"
    shared = ["--rm", f"--network={name}", f"--volume={PROGRAMS}:/programs:ro", "--workdir=/programs", *_flags(ENV)]
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(nodes)]
        began = time.perf_counter()
        bench.docker("network", "create", name)
        try:
            clients = []
            for node, file in enumerate(files):
                argv = ["docker", "--host", bench.host, "run", f"--name={name}-{node}", *shared]
                argv += map(str, words(node, f"{name}-0"))
                clients.append(subprocess.Popen(argv, stdout=file, stderr=file))
            codes = [client.wait() for client in clients]
        except BaseException:
            argv = ["docker", "--host", bench.host, "rm", "--force", *(f"{name}-{node}" for node in range(nodes))]
            subprocess.run(argv, capture_output=True)
            raise
        finally:
            bench.docker("network", "rm", name)
        seconds, output = time.perf_counter() - began, ""
        for file in files:
            file.seek(0)
            output += file.read()
    if any(codes):
        raise WrongResult(f"by hand, the nodes exited with {codes}:\n{output[-3000:]}")
    return seconds, output
