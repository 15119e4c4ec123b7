"""A worker with no keys of its own logs in with those of its backend's block."""

import pkgutil
import subprocess
import uuid
from pathlib import Path

import pytest

from prefect_trainer import Client, EngineUnavailable, train
from prefect_trainer.engines import registry
from prefect_trainer.local.home import home
from support.runs import Run


@pytest.mark.on("ssh", "slurm")
@pytest.mark.everywhere
def test_a_saved_block_brings_all_that_a_login_needs_and_its_key_is_stored_nowhere_else(site, prefect_server):
    fields = site.backend.public()
    host = fields.get("login") or fields["hosts"][0]
    config = dict(line.split(" ", 1) for line in subprocess.check_output(["ssh", "-G", host], text=True).splitlines())
    fields |= {"hosts": [host]} if "hosts" in fields else {}
    fields["ssh_options"] = ["-F", "/dev/null", "-l", config["user"], "-o", f"ProxyCommand={config['proxycommand']}"]
    key, known = Path(config["identityfile"]).read_text(), Path(config["globalknownhostsfile"]).read_text()
    block = pkgutil.resolve_name(registry.of_kind(site.backend.kind).block)

    for half, cause in [({}, "`known_hosts`"), ({"known_hosts": known}, "`private_key`")]:
        with pytest.raises(EngineUnavailable, match=cause):
            Client(block(**fields | half)).run(site.job(lambda: 1))

    saved, name = block(**fields | {"known_hosts": known, "private_key": key}), uuid.uuid4().hex
    saved.save(name)
    state = train(site.job(lambda: 1), f"{saved.get_block_type_slug()}/{name}", return_state=True)
    client = Client(saved)
    assert (state.result().value, client.wait(client.submit(site.job(lambda: 2))).value) == (1, 2)

    part, run = "".join(key.splitlines()[1:-1])[128:192], Run.of(state)
    stored = [path.read_text(errors="replace") for path in home().rglob("*") if path.is_file()]
    assert not [text for text in (*stored, run.log(), run.artifacts()["summary"].data) if part in text]
