"""Tokens and keys reach only those who need them, and stay in no place that others can read."""

import json
import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from prefect_trainer import node
from prefect_trainer.local.home import home
from support import hosts, launchers, slurm, stores
from support.buckets import bucket, in_store, s3_process  # noqa: F401
from support.waiting import until


def new_token():
    return f"tok{os.urandom(10).hex()}"


def readable_by_others(root):
    """The files below `root` that another user could open, if they could get to `root`."""
    mode = root.lstat().st_mode
    if stat.S_ISDIR(mode):
        return [each for path in root.iterdir() for each in readable_by_others(path)] if mode & 0o011 else []
    return [root] if stat.S_ISREG(mode) and mode & 0o044 else []


@pytest.mark.everywhere
@pytest.mark.slow_on("podman", "slurm")
def test_tokens_in_a_jobs_fields_are_masked_and_in_no_file_that_others_can_read(site):
    script = "import os, sys\nprint(os.environ['HF_TOKEN'], *sys.argv[1:], os.environ['PLAIN'] == 'x' * 9)\n"
    script += "while not os.path.exists('go'): __import__('time').sleep(0.05)"
    in_env, in_args = new_token(), new_token()
    fields = {"env": {"HF_TOKEN": in_env, "PLAIN": "x" * 9}, "args": ["--api-key", in_args, "--eos_token", "endoftext"]}
    fields |= {"script": "fit.py", "files": {"fit.py": script}}
    if site.name not in ("process", "docker", "podman", "rootless", "kubernetes"):
        fields["output"] = f"{site.backend.output_root}/tokens-{os.urandom(4).hex()}"
    else:
        fields["output"] = "out"

    def leaks():
        paths = [*readable_by_others(home()), *readable_by_others(site.output(site.client().get(job_id)))]
        return [path for path in paths for token in (in_env, in_args) if token.encode() in path.read_bytes()]

    shown = json.dumps(site.client().dry_run(site.job(**fields)))
    assert in_env not in shown and in_args not in shown
    job_id, ended = site.start(**fields)
    site.wait_for_line(job_id, "True")
    assert site.lines(job_id) == ["*** --api-key *** --eos_token endoftext True"]
    assert leaks() == []
    site.touch(job_id, "go")
    assert (ended.result().status, leaks()) == ("succeeded", [])


@pytest.mark.on("process")
def test_a_token_in_kwargs_is_masked_and_the_records_copy_has_no_values(site):
    token = new_token()
    result = site.run(lambda token, note: print(token, note), kwargs={"token": token, "note": "unpublished"})
    assert site.lines(result.id) == ["*** unpublished"]
    copy = Path(result.output, "prefect-trainer", result.id, "record.json").read_text()
    assert token not in copy and "unpublished" not in copy


@pytest.mark.parametrize(("name", "shipped"), [("HF_TOKEN", ["fit.py"]), ("RUN_NAME", ["fit.py", "job.yaml"])])
@pytest.mark.on("process")
def test_a_job_file_is_shipped_with_its_code_unless_it_holds_a_token(site, name, shipped):
    Path("fit.py").touch()
    Path("job.yaml").write_text(f"script: fit.py\nruntime: plain\nenv: {{{name}: {new_token()}}}")
    assert sorted(os.listdir(Path(site.client().run("job.yaml").output, "work"))) == shipped


@pytest.mark.on("process", "slurm", "ssh")
def test_ranks_get_prefects_key_only_through_copy_env_and_then_masked(site, monkeypatch):
    monkeypatch.setenv("PREFECT_API_KEY", key := f"pnu_{new_token()}")

    def look():
        print(os.environ.get("PREFECT_API_KEY"))
        return os.environ.get("PREFECT_API_KEY", "")[::-1]

    assert site.run(look).value == ""
    result = site.run(look, copy_env=["PREFECT_API_KEY"])
    assert (result.value, site.lines(result.id)) == (key[::-1], ["***"])


@pytest.mark.on("docker", "podman")
@pytest.mark.slow
def test_the_stores_key_is_not_among_a_containers_settings(site, in_store):  # noqa: F811
    def work():
        print("ready")
        while not node.should_stop():
            time.sleep(0.05)
        (node.output_dir() / "model").write_text("weights")

    job_id, _ = site.start(work)
    site.wait_for_line(job_id, "ready")
    assert stores.SECRET not in site.api.call("GET", f"/containers/{site.container(job_id, 'node-0')}/json").text
    assert in_store.read(f"{site.client().stop(job_id).output}/model") == "weights"


@pytest.mark.on("slurm")
def test_no_key_stays_on_the_shared_disk_after_a_job_that_no_one_watches(site, bucket):  # noqa: F811
    token = new_token()
    site.backend = site.backend.model_copy(update={"output_root": f"{hosts.SHARED}/keys-{os.urandom(4).hex()}"})
    with hosts.store_for_machines(bucket) as env:
        fields = {"copy_env": ["MY_TOKEN"], "output": f"{bucket.root}/run", "env": env}
        job = site.job(command=["sh", "-c", "echo ready; sleep 3"], **fields)
        path = launchers.program(site, job, "Client(backend).run(job)")
        with launchers.running(path, env={"MY_TOKEN": token}) as launcher:
            job_id = until(site.own_jobs)[0].id
            site.wait_for_line(job_id, "ready")
            launcher.kill()
            launcher.wait()
        until(lambda: not slurm.queue(job_id))
        files = [
            path for path in (hosts.shared_disk() / Path(site.backend.output_root).name).rglob("*") if path.is_file()
        ]
        assert [path for path in files if job_id in path.parts]
        assert [path for path in files for key in (token, stores.SECRET) if key.encode() in path.read_bytes()] == []
        assert site.client().wait(job_id).status == "succeeded"


@pytest.mark.on("process")
@pytest.mark.long
def test_a_submitted_job_has_its_submitters_variables_however_early_another_process_lists_it(site, monkeypatch):
    lister = "from prefect_trainer import Client\nprint(flush=True)\nwhile True: Client().list()"
    reader_env = os.environ | {"SEED": "reader"}
    monkeypatch.setenv("SEED", "submitter")
    with subprocess.Popen([sys.executable, "-c", lister], env=reader_env, stdout=subprocess.PIPE) as reader:
        try:
            reader.stdout.readline()
            jobs = [site.job(command=["printenv", "SEED"], copy_env=["SEED"] * (number % 2)) for number in range(4)]
            results = [site.client().wait(job_id) for job_id in list(map(site.client().submit, jobs))]
        finally:
            reader.kill()
    assert [(result.status, site.lines(result.id)) for result in results] == [("succeeded", ["submitter"])] * 4
