"""The process that copies a container's log on a host, against this machine's engines. The hosts have only Docker."""

import json
import subprocess
import sys
import uuid

import pytest

from prefect_trainer._remote.host.container_monitor import LogCopy
from prefect_trainer.engines.container.transport.helpers import created, helper_spec

MONITOR = "import sys; from prefect_trainer._remote.host.container_monitor import main; main(sys.argv[1])"


@pytest.mark.on("docker", "podman", "rootless")
@pytest.mark.parametrize("has_exited", [False, True])
def test_a_container_that_prints_much_and_exits_has_each_line_copied_once(site, tmp_path, has_exited):
    if not (site.backend.host or "").startswith("unix://"):
        pytest.skip("needs the engine's socket in DOCKER_HOST or CONTAINER_HOST")
    code = "import time; print('first', flush=True); time.sleep(1); print(*range(30000), sep='\\n'); exit(3)"
    spec = helper_spec(site.image("python"), ["python", "-c", code], {"prefect-trainer.job": uuid.uuid4().hex})
    (tmp_path / "node.container").write_text(json.dumps([site.backend.host.removeprefix("unix://"), spec.name]))
    (tmp_path / "node.status").write_text("   ")
    with created(site.api, spec) as container, (tmp_path / "node.out").open("ab") as spool:
        site.api.start(container)
        if has_exited:
            site.api.wait(container)
        subprocess.run([sys.executable, "-c", MONITOR, tmp_path / "node"], stdout=spool, check=True, timeout=120)
    assert (tmp_path / "node.out").read_text().splitlines() == ["first", *map(str, range(30000))]
    assert int((tmp_path / "node.status").read_text()) == 3


class Written(bytearray):
    write = bytearray.extend

    def flush(self):
        pass


@pytest.mark.parametrize(
    ("again", "expected"),
    [
        ([b"one\n", b"two\n", b"three\n"], b"one\ntwo\nthree\n"),
        ([b"one\n"], b"one\ntw"),
        ([b"o\n", b"three\n"], b"one\ntwo\nthree\n"),  # the engine has cut off the start
    ],
)
def test_a_log_that_is_opened_again_adds_only_what_is_new(again, expected):
    written = Written()
    copy = LogCopy(written)
    copy.add(iter([b"one\n", b"tw"]))
    copy.add(iter(again))
    assert written == expected
