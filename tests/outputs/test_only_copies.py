"""The only copy of what a job wrote stays until its user deletes it, and no job succeeds without its files."""

import io
import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from prefect_trainer import InvalidJob, JobFailed, TrainerError, node
from prefect_trainer.engines.kubernetes import in_pods
from prefect_trainer.local.console import Console
from support import hosts, launchers, stores
from support.buckets import files_under, reaching
from support.waiting import until


def write_models():
    (node.output_dir() / f"model-{os.environ['RANK']}").write_text("weights")
    Path("clash").write_text(os.environ["RANK"])


def models_in(site, job_id, folder):
    return [path.read_text() for path in site.client().download(job_id, folder, "model-*")]


@pytest.mark.on("process")
def test_a_job_whose_work_the_store_refuses_does_not_succeed_and_keeps_its_files(site, in_store, tmp_path):
    def work(go):
        print("ready")
        while not os.path.exists(go):
            time.sleep(0.05)
        write_models()

    job_id, ended = site.start(work, kwargs={"go": str(Path("go").absolute())})
    site.wait_for_line(job_id, "ready")
    in_store.relay.cut(stores.DENIED)
    Path("go").touch()
    result = ended.result()
    assert (result.status, result.failure.kind, len(result.attempts)) == ("failed", "setup", 1)
    assert "could not be uploaded" in result.failure.message and "Access Denied" in result.failure.message
    assert any(f"`prefect-trainer cp {job_id} FOLDER` fetches it" in text for text in result.warnings)
    assert models_in(site, job_id, tmp_path / "while refused") == ["weights"]


@pytest.mark.on("ssh", "slurm", "kubernetes", "docker", "ssh-docker")
@pytest.mark.everywhere
@pytest.mark.slow_on("kubernetes", "docker", "ssh-docker")
def test_what_was_not_uploaded_stays_on_its_node_until_the_output_is_deleted(site, bucket, tmp_path):
    def work():
        write_models()
        with node.checkpoint(1) as folder:
            (folder / f"shard-{os.environ['RANK']}").write_text("shard")
            (folder / "no store takes this").symlink_to("/etc/passwd")

    with ExitStack() as stack:
        if isinstance(site, hosts.HostSite):
            fields = {"output": f"{bucket.root}/run", "env": stack.enter_context(hosts.store_for_machines(bucket))}
        else:
            fields = stack.enter_context(reaching(site, bucket)) or {}
        result = site.fail(work, nodes=2, **fields)
        assert result.failure.kind == "setup" and any("had not uploaded" in text for text in result.warnings)
        shards = site.client().download(result.id, tmp_path / "copy", "**/shard-*")
        assert sorted(path.name for path in shards) == ["shard-0", "shard-1"]
        assert models_in(site, result.id, tmp_path / "copy") == ["weights"] * 2
        site.client().delete(result.id, output=True)
    assert not site.leftovers(result.id)


@pytest.mark.on("ssh")
def test_a_model_whose_replica_does_not_fit_stays_on_its_host(site, tmp_path):
    host, disk = hosts.names()[0], f"/tmp/small-{os.urandom(4).hex()}"
    setup = [*hosts.SETUP, f"export PREFECT_TRAINER_HOME={disk}"]
    client = site.client(hosts=[host], setup=setup, output_root=None)
    hosts.as_root(host, "mount", "--mkdir", "-t", "tmpfs", "-o", "size=32m", "tests", disk)
    try:
        with pytest.raises(JobFailed, match="No space left") as failed:
            client.run(site.job(lambda: Path("model").write_bytes(b"w" * 20_000_000)))
        (model,) = client.download(failed.value.result.id, tmp_path, "work/model")
        assert model.stat().st_size == 20_000_000
        client.delete(failed.value.result.id, output=True)
        assert not hosts.as_root(host, "find", disk, "-name", "model")
    finally:
        hosts.as_root(host, "umount", "--lazy", disk)


@pytest.mark.on("process")
def test_a_job_has_not_succeeded_until_its_files_are_merged_and_wait_finishes_that(
    site, in_store, monkeypatch, tmp_path
):
    from s3fs import S3FileSystem

    async def refuse(*_, **__):
        raise PermissionError("Access Denied")

    with monkeypatch.context() as patch, pytest.raises(TrainerError, match="Access Denied") as refusal:
        patch.setattr(S3FileSystem, "_cp_file", refuse)  # in this process alone, so the nodes' uploads go through
        site.run(write_models, nodes=2)
    (unfinished,) = site.own_jobs()
    assert unfinished.status == "running" and f"status --wait {unfinished.id}" in str(refusal.value)
    assert site.client().wait(unfinished.id).status == "succeeded"
    assert models_in(site, unfinished.id, tmp_path) == ["weights"] * 2


@pytest.fixture
def no_claim(site):
    before, site.backend = site.backend, site.backend.model_copy(update={"storage_claim": None, "output_root": None})
    yield
    site.backend = before


@pytest.mark.on("kubernetes")
def test_the_files_of_pods_with_no_claim_come_home(site, no_claim):
    result = site.run(write_models, nodes=2, output="kept")
    written = [name for name in files_under("kept") if not name.startswith("prefect-trainer/")]
    assert (result.output, written) == (
        os.path.abspath("kept"),
        ["model-0", "model-1", "nodes/1/work/clash", "work/clash"],
    )
    assert Path("kept/work/clash").read_text() == "0"


@pytest.mark.on("kubernetes")
@pytest.mark.slow
@pytest.mark.parametrize("retry_delay", [0, 6], ids=["in place", "in new pods"])
def test_so_do_those_of_each_failed_attempt(site, no_claim, retry_delay):
    def work():
        Path(f"attempt-{os.environ['TRAINER_ATTEMPT']}").write_text("written")
        raise ValueError("after writing")

    result = site.fail(work, retries=1, retry_delay=retry_delay)
    assert result.failure.message == "ValueError: after writing"
    assert files_under(Path(result.output, "work")) == ["attempt-1", "attempt-2"]


@pytest.mark.on("kubernetes")
@pytest.mark.slow
@pytest.mark.parametrize("hears_the_stop", [True, False])
def test_so_do_those_of_a_stopped_job(site, no_claim, hears_the_stop):
    def work(hears_the_stop):
        write_models()
        while not node.should_stop() or not hears_the_stop:
            print("ready")
            time.sleep(0.2)
        Path("saved at the stop").touch()

    job_id, ended = site.start(work, kwargs={"hears_the_stop": hears_the_stop}, nodes=2, grace_period=3)
    for number in range(2):
        site.wait_for_line(job_id, "ready", node=number)
    output = Path(site.client().stop(job_id).output)
    assert ended.result().status == "cancelled"
    assert sorted(path.name for path in output.glob("model-*")) == ["model-0", "model-1"]
    assert (output / "work/saved at the stop").exists() == hears_the_stop


@pytest.mark.on("kubernetes")
@pytest.mark.slow
@pytest.mark.parametrize("is_removed", [False, True])
def test_unwatched_pods_stay_for_their_files_and_a_job_that_lost_them_has_not_succeeded(site, no_claim, is_removed):
    script = "echo ready; sleep 5; echo weights > ../trainer/output/model-$RANK"
    job = site.job(command=["sh", "-c", script], timeout="1h")
    with launchers.running(launchers.program(site, job, "Client(backend).run(job)")) as launcher:
        job_id = until(site.own_jobs)[0].id
        site.wait_for_line(job_id, "ready")
        launcher.kill()
        launcher.wait()
    until(lambda: not site.running(job_id))
    assert site.pod(job_id, "node-0")["status"]["phase"] == "Running"
    assert "activeDeadlineSeconds" not in site.objects("jobs", job_id)[0]["spec"]
    if is_removed:
        site.remove_node(job_id, "node-0")
        until(lambda: not site.objects("pods", job_id))
    result = site.client().wait(job_id)
    assert (result.status, len(result.attempts)) == ("succeeded", 1 + is_removed)
    assert Path(result.output, "model-0").read_text() == "weights\n"


@pytest.mark.on("kubernetes")
@pytest.mark.slow
def test_a_colleagues_stop_reaches_unwatched_pods_that_hold_files_and_wait_to_restart(site, no_claim, tmp_path):
    job = site.job(command=["sh", "-c", "echo ready; sleep 5; touch kept; exit 3"], retries=1, retry_delay=10)
    with launchers.running(launchers.program(site, job, "Client(backend).run(job)")) as launcher:
        job_id = until(site.own_jobs)[0].id
        site.wait_for_line(job_id, "ready")
        launcher.kill()
        launcher.wait()
    until(lambda: not site.running(job_id))
    with launchers.elsewhere(tmp_path / "colleague"):
        site.client().stop(job_id)
    sockets = io.BytesIO()
    arguments = ["-c", "print(open('/proc/net/unix').read())"]
    in_pods.run_python(site.engine.api, site.pod(job_id, "node-0"), arguments, Console(None, sockets, sockets))
    assert b"Inode" in sockets.getvalue() and b"-after-1" not in sockets.getvalue()
    result = site.client().wait(job_id)
    assert (len(result.attempts), Path(result.output, "work/kept").exists()) == (1, True)


@pytest.mark.on("kubernetes")
@pytest.mark.slow
def test_pods_with_no_claim_cannot_checkpoint_or_resume(site, no_claim):
    def save():
        with node.checkpoint(1):
            pass

    with pytest.raises(JobFailed, match=r"node\.checkpoint: .* `storage_claim`"):
        site.run(save)
    with pytest.raises(InvalidJob, match=r"resume: .* `storage_claim`"):
        site.run(save, output="kept", resume=True)
