"""Outputs come home and belong to whoever launched the job, wherever the engine is and whoever runs it."""

import json
import os
import pwd
import shutil
import site as python_site
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import prefect_trainer
from prefect_trainer import EngineUnavailable, JobFailed
from support.remotes import shared_folder, socket_of, ssh_server
from support.servers import Relay
from support.sites import CONTAINERS
from support.waiting import missing

pytestmark = pytest.mark.on(*CONTAINERS)

# Run by another user, or in another view of the file system. It says what that user can see and do afterwards.
LAUNCHER = """
import json, os, pathlib, shutil, sys
from prefect_trainer import Client, Job
from prefect_trainer.engines.container.settings import ContainerSettings

order = json.loads(sys.argv[1])
script = "mkdir -p ../trainer/output/private && cd ../trainer/output && chmod 700 private && id -u > private/uid"
seen = []
for number, user in enumerate(order["users"]):
    job = Job(command=["sh", "-c", script], runtime="plain", image=order["image"], output=f"out-{number}")
    output = pathlib.Path(Client(ContainerSettings(**order["backend"], user=user)).run(job).output)
    seen.append({
        "ran as": int((output / "private/uid").read_text()),
        "owners": sorted({path.lstat().st_uid for path in output.rglob("*")}),
        "copied": "copied there and back" in pathlib.Path("log").read_text(),
    })
    shutil.rmtree(output)
print(json.dumps(seen))
"""


def launch_as(site, folder, prefix, python, users, **options):
    if os.getuid():
        pytest.skip("only root can be another user")
    order = {"backend": {"engine": site.api.name, "host": site.api.address}, "image": site.image("python")}
    paths = [Path(prefect_trainer.__file__).parents[1], *python_site.getsitepackages()]
    env = {"PATH": "/usr/bin:/bin", "HOME": str(folder), "PYTHONPATH": ":".join(map(str, paths))}
    log = "import logging; logging.basicConfig(filename='log', level=logging.INFO)"
    argv = [*prefix, python, "-c", log + LAUNCHER, json.dumps(order | {"users": users})]
    done = subprocess.run(argv, env=env, cwd=folder, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.everywhere
@pytest.mark.on("docker", "rootless")
def test_a_user_who_is_not_root_owns_the_outputs_whoever_wrote_them(site):
    socket = os.stat(socket_of(site))
    python = f"/usr/bin/python3.{sys.version_info.minor}"  # ours may lie in root's home
    if not os.path.exists(python):
        pytest.skip(f"there is no {python}")
    uid = socket.st_uid or pwd.getpwnam("nobody").pw_uid
    with shared_folder() as folder:
        users = [None, "4321" if socket.st_uid else "root"]
        seen = launch_as(site, folder, [], python, users, user=uid, group=uid, extra_groups=[socket.st_gid])
    inside = [0, 4321] if socket.st_uid else [uid, 0]
    assert seen == [{"ran as": each, "owners": [uid], "copied": False} for each in inside]


@pytest.mark.on("docker", "podman")
def test_an_engine_that_cannot_see_our_folder_gets_a_copy(site, tmp_path):
    if not shutil.which("unshare"):
        missing("unshare is not installed")
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs ours "$PWD" && cd "$PWD" && exec "$@"', "sh"]
    seen = launch_as(site, Path.cwd(), private, sys.executable, [None])
    assert seen == [{"ran as": 0, "owners": [0], "copied": True}]
    assert list(Path.cwd().iterdir()) == []


@pytest.mark.on("docker", "podman")
def test_another_user_can_rewrite_the_output_but_not_the_record_and_permissions_are_restored(site):
    def tamper():
        import os
        from pathlib import Path

        from prefect_trainer import node

        ours = node.output_dir() / "prefect-trainer"
        record = ours / os.environ["TRAINER_JOB_ID"] / "record.json"
        (node.output_dir() / "model").write_text("new")
        done = []
        for act in (lambda: record.write_text("{}"), record.unlink, lambda: ours.rename(ours.with_name("moved"))):
            try:
                done.append(act())
            except OSError as error:
                done.append(error.strerror)
        Path("bait").symlink_to("/etc/passwd")
        return done

    output = Path("out")
    output.mkdir(mode=0o700)
    (output / "model").touch(mode=0o600)
    for user in (None, "4321"):
        (output / "work/bait").unlink(missing_ok=True)
        result = site.client(user=user).run(site.job(tamper, output="out"))
        assert result.value == ["Read-only file system"] * 2 + ["Device or resource busy"]
    assert (output / "model").read_text() == "new"
    assert [path.stat().st_mode & 0o777 for path in (output, output / "model")] == [0o700, 0o600]
    assert {path.lstat().st_uid for path in output.rglob("*")} == {os.getuid()}


@pytest.fixture
def remote(request, site, tmp_path, monkeypatch):
    """The engine's address as if it were on another machine."""
    with ExitStack() as stack:
        if getattr(request, "param", "tcp") == "ssh":
            yield stack.enter_context(ssh_server(site, tmp_path / "ssh", monkeypatch))
        else:
            yield f"tcp://127.0.0.1:{stack.enter_context(Relay(socket_of(site))).port}"


def count_on(fail):
    import os
    from pathlib import Path

    from prefect_trainer import node

    last = node.latest_checkpoint()
    step = int((last / "step").read_text()) + 1 if last else 1
    with node.checkpoint(step) as folder:
        (folder / "step").write_text(str(step))
    Path("model.pt").write_text(f"{Path('code.txt').read_text()} {Path('data/rows').read_text()} {step}")
    print("step", step)
    if fail:
        raise ValueError(f"attempt {os.environ['TRAINER_ATTEMPT']}")
    return step


@pytest.mark.parametrize("remote", ["tcp", pytest.param("ssh", marks=pytest.mark.slow)], indirect=True)
def test_a_failed_jobs_files_come_back_from_a_remote_engine_and_the_next_job_resumes(site, remote):
    Path("data").mkdir()
    Path("data/rows").write_text("rows")
    fields = {"output": "out", "files": {"code.txt": "code"}, "inputs": {"data": "data"}}
    with pytest.raises(JobFailed, match="attempt 2") as caught:
        site.client(host=remote).run(site.job(count_on, kwargs={"fail": True}, retries=1, retry_delay=0, **fields))
    assert Path(caught.value.result.checkpoint, "step").read_text() == "2"
    assert Path("out/work/model.pt").read_text() == "code rows 2"
    assert not Path("out/work/data/rows").exists()
    client = site.client(host=remote, user="4321")
    result = client.run(site.job(count_on, kwargs={"fail": False}, resume=True, **fields))
    assert (result.value, site.lines(result.id)) == (3, ["step 3"])
    assert Path("out/work/model.pt").read_text() == "code rows 3"
    assert {path.lstat().st_uid for path in Path("out").rglob("*")} == {os.getuid()}


@pytest.mark.parametrize("remote", ["ssh"], indirect=True)
def test_nothing_that_a_remote_job_writes_lands_outside_its_output_or_in_its_record(site, remote, tmp_path, caplog):
    def tamper(outside):
        import os
        from pathlib import Path

        from prefect_trainer import node

        output = node.output_dir()
        (output / "prefect-trainer" / os.environ["TRAINER_JOB_ID"] / "record.json").write_text("forged")
        (output / "shortcut").unlink()
        (output / "shortcut").mkdir()
        (output / "shortcut/file").write_text("the job's")
        (output / "absolute").symlink_to(outside)
        (output / "here").symlink_to(".")
        (output / "chained").symlink_to("here/..")
        os.mkfifo(output / "pipe")
        Path("model").write_text("weights")
        Path("model").chmod(0o4755)
        os.link("model", "twin")
        (output / "best").symlink_to("/workspace/model")

    outside, output = tmp_path / "outside", Path("out")
    outside.mkdir()
    output.mkdir()
    for name in ("shortcut", "kept"):
        (output / name).symlink_to(outside)
    client = site.client(host=remote)
    result = client.run(site.job(tamper, kwargs={"outside": str(outside)}, output="out"))
    assert client.get(result.id).status == "succeeded"
    assert list(outside.iterdir()) == []
    assert set(os.listdir(output)) == {"prefect-trainer", "work", "shortcut", "kept", "here", "best"}
    assert (output / "shortcut/file").read_text() == "the job's"
    assert (output / "best").read_text() == (output / "work/twin").read_text() == "weights"
    assert (output / "work/model").stat().st_mode & 0o7700 == 0o700
    assert "Not copied back: chained: it links to here/.." in caplog.text


@pytest.mark.everywhere
@pytest.mark.on("docker", "podman")
@pytest.mark.parametrize("remote", ["ssh"], indirect=True)
def test_an_ssh_host_with_an_unknown_key_is_refused(site, remote, tmp_path):
    (tmp_path / "ssh/known").write_text("")
    with pytest.raises(EngineUnavailable, match="Host key verification failed"):
        site.client(host=remote).run(site.job(command=["true"]))
