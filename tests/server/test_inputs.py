"""Inputs from S3, the Hugging Face Hub and paths."""

import json
import logging
import os
import subprocess
import sys
import urllib.request
import uuid
from pathlib import Path

import pytest

from prefect_trainer import InvalidJob
from prefect_trainer.local.home import home
from support import stores
from support.servers import Relay
from support.sites import CONTAINERS
from support.waiting import missing, until

pytestmark = pytest.mark.on("process")


@pytest.fixture(autouse=True)
def no_logins(monkeypatch, tmp_path, caplog):
    for name in [name for name in os.environ if name.startswith("AWS_") or name == "HF_TOKEN"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    caplog.set_level(logging.INFO, "prefect_trainer")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if not stores.WEED:
        missing("SeaweedFS is not installed; run .ci/tools/server.sh")
    with stores.s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def hub():
    with stores.Hub({"train/a.csv": "1,2", "train/b.bin": "big", "README.md": "about"}) as server:
        yield server


def put(s3, objects, prefix=None):
    prefix = prefix or uuid.uuid4().hex
    for key, text in objects.items():
        s3[1].put_object(Bucket=stores.BUCKET, Key=f"{prefix}/{key}", Body=text.encode())
    return prefix


def read_inputs():
    found = {}
    for variable, place in os.environ.items():
        if variable.startswith("TRAINER_INPUT_"):
            path = Path(place)
            files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
            root = path.parent if path.is_file() else path
            found[variable[14:].lower()] = {str(file.relative_to(root)): file.read_text() for file in files}
    return found


def read_and_try_to_write(names):
    writable = []
    for name in names:
        if os.stat(name).st_mode & 0o222 and not os.statvfs(name).f_flag & os.ST_RDONLY:
            writable.append(name)
    return {"inputs": read_inputs(), "writable": writable}


@pytest.mark.on("process", *CONTAINERS)
@pytest.mark.xdist_group("s3")
@pytest.mark.slow_on("docker")
def test_every_kind_of_input_reaches_every_node_read_only_and_is_fetched_once(site, s3, hub, caplog, tmp_path):
    prefix = put(s3, {"data/a[1].txt": "a", "data/deep/b c.txt": "b", "data/x.tmp": "", "data2/c": "", "one.txt": "1"})
    (tmp_path / "local").mkdir()
    (tmp_path / "local" / "l.txt").write_text("local")
    inputs = {
        "folder": f"s3://bucket/{prefix}/data?ignore=*.tmp",
        "object": f"s3://bucket/{prefix}/one.txt",
        "hub": "hf://datasets/team/data/train?ignore=b.*",
        "local": str(tmp_path / "local"),
        "file": str(tmp_path / "local" / "l.txt"),
    }
    # What is meant for the nodes must not reach the fetch.
    env = stores.s3_variables(s3[0]) | hub.variables | {"HF_HUB_OFFLINE": "1", "AWS_CONFIG_FILE": "/in/the/image"}
    names = ["folder/a[1].txt", "object/one.txt", "hub/a.csv", "local/l.txt", "file/l.txt"]
    job = {"inputs": inputs, "env": env, "kwargs": {"names": names}}
    expected = {
        "inputs": {
            "folder": {"a[1].txt": "a", "deep/b c.txt": "b"},
            "object": {"one.txt": "1"},
            "hub": {"a.csv": "1,2"},
            "local": {"l.txt": "local"},
            "file": {"l.txt": "local"},
        },
        "writable": names[3:] if site.name == "process" else [],
    }
    assert site.run(read_and_try_to_write, nodes=2, **job).values == [expected] * 2
    assert site.run(read_and_try_to_write, **job).value == expected
    assert (caplog.text.count(": fetching"), hub.downloads) == (3, ["train/a.csv"])


@pytest.mark.xdist_group("s3")
def test_a_changed_object_is_fetched_again_and_no_old_copy_is_used_when_s3_is_away(site, s3):
    prefix = put(s3, {"a": "old"})
    with Relay(s3[0]) as relay:
        job = {"inputs": {"data": f"s3://bucket/{prefix}"}, "env": stores.s3_variables(relay.port)}
        assert site.run(read_inputs, **job).value == {"data": {"a": "old"}}
        put(s3, {"a": "new"}, prefix)
        assert site.run(read_inputs, **job).value == {"data": {"a": "new"}}
        relay.cut()
        put(s3, {"a": "newest"}, prefix)
        job_id, ended = site.start(read_inputs, **job, retry_delay=1)
        until(lambda: site.client().get(job_id).retry_in)
        relay.mend()
        result = ended.result()
    assert (result.attempts[0].failure.kind, result.value) == ("setup", {"data": {"a": "newest"}})


@pytest.mark.xdist_group("s3")
def test_a_wrong_key_or_login_fails_at_once_with_the_servers_reason(site, s3):
    prefix, env = put(s3, {"abc": ""}), stores.s3_variables(s3[0])
    absent = site.fail(read_inputs, inputs={"data": f"s3://bucket/{prefix}/ab"}, env=env, retries=1)
    env |= {"AWS_SECRET_ACCESS_KEY": "wrong"}
    denied = site.fail(read_inputs, inputs={"data": f"s3://bucket/{prefix}"}, env=env, retries=1)
    assert [attempt.failure.kind for attempt in (*absent.attempts, *denied.attempts)] == ["setup"] * 2
    assert "inputs.data" in absent.failure.message and "no object" in absent.failure.message
    assert "SignatureDoesNotMatch" in denied.failure.message


def test_a_module_of_the_project_does_not_shadow_one_that_the_fetch_needs(site, hub):
    Path("http.py").write_text("raise ImportError('the project has a module of this name')")
    job = {"inputs": {"data": "hf://datasets/team/data/README.md"}, "env": hub.variables}
    assert site.run(read_inputs, **job).value == {"data": {"README.md": "about"}}


@pytest.mark.long
def test_an_unchanged_repository_costs_one_request_and_a_pinned_one_none(site, hub):
    job = {"inputs": {"data": "hf://datasets/team/data/README.md"}, "env": hub.variables}
    site.run(read_inputs, **job)
    hub.files["README.md"] = "changed"
    pinned = job | {"inputs": {"data": f"hf://datasets/team/data@{hub.commit}/*.md"}}
    for each, requests in ((job, 1), (pinned, 0)):
        assert site.run(read_inputs, **each).value == {"data": {"README.md": "changed"}}
        hub.requests.clear()
        assert site.run(read_inputs, **each).value == {"data": {"README.md": "changed"}}
        assert len(hub.requests) == requests
    refused = site.fail(read_inputs, **job | {"env": hub.variables | {"HF_TOKEN": "revoked"}})
    assert "401" in refused.failure.message
    hub.status = 503
    assert site.run(read_inputs, **pinned).value == {"data": {"README.md": "changed"}}


def test_a_fetch_that_is_cut_short_is_never_seen_and_racing_jobs_share_the_next(site, hub, caplog):
    job = {"inputs": {"data": "hf://datasets/team/data/train/a.csv"}, "env": hub.variables}
    hub.flowing.clear()
    stopped, _ = site.start(read_inputs, **job)
    until(lambda: hub.downloads and "MB so far" in caplog.text)
    racers = [site.start(read_inputs, **job)[1] for _ in range(2)]
    until(lambda: caplog.text.count("waiting for another job") == 2)
    assert site.client().stop(stopped).status == "cancelled"
    assert not [path for path in home("inputs").glob("*/version-*") if path.is_symlink()]
    hub.flowing.set()
    assert [racer.result().value for racer in racers] == [{"data": {"a.csv": "1,2"}}] * 2
    assert hub.downloads == ["train/a.csv"] * 2


def test_a_hub_that_is_overloaded_is_tried_again(site, hub):
    hub.status = 503
    job = {"inputs": {"data": "hf://datasets/team/data"}, "env": hub.variables}
    result = site.fail(read_inputs, **job, retries=1, interruption_retries=1, retry_delay=0)
    assert len(result.attempts) > 1
    assert "503" in result.failure.message


def test_a_model_comes_from_the_real_hub(site):
    try:
        urllib.request.urlopen("https://huggingface.co/api/models/distilbert/distilgpt2", timeout=20).close()
    except OSError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    model = site.run(read_inputs, inputs={"model": "hf://distilbert/distilgpt2/*config.json"}).value["model"]
    assert json.loads(model["config.json"])["model_type"] == "gpt2"
    assert all(name.endswith("config.json") for name in model)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf://a/b", r"pip install 'prefect-trainer\[huggingface\]'"),
        ("s3://a/b", r"pip install 'prefect-trainer\[s3\]'"),
        ("hf://a b", "is not hf://"),
        ("hf://a/b/../c", r"\.\. in its path"),
        ("absent", "does not exist"),
    ],
)
def test_an_input_that_cannot_be_had_is_refused_before_anything_starts(site, monkeypatch, source, message):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(InvalidJob, match=rf"inputs\.data: .*{message}"):
        site.client().dry_run(site.job(read_inputs, inputs={"data": source}))


@pytest.mark.parametrize("revision", ["refs/convert/parquet", "refs/pr/12"])
@pytest.mark.on("process")
def test_one_of_the_hubs_own_revisions_is_not_split_at_its_slashes(site, hub, revision):
    name = next(iter(hub.files))
    inputs = {"data": f"hf://datasets/team/data@{revision}/{name}"}
    result = site.run(command=["cat", "${TRAINER_INPUT_DATA}"], inputs=inputs, env=hub.variables)
    assert "\n".join(site.lines(result.id)) == hub.files[name].strip()
    assert hub.requests[0] == f"/api/datasets/team/data/revision/{revision}"


@pytest.mark.on("process")
def test_two_machines_that_see_no_lock_of_the_other_both_get_a_whole_input(site, hub, tmp_path):
    def fetching(machine):
        code = (
            f"import fcntl, os; fcntl.flock = lambda *_: None; real = os.uname()\n"
            f"os.uname = lambda: os.uname_result((real[0], {machine!r}, *real[2:]))\n"
            "from prefect_trainer._remote.setup import fetch\n"
            f"fetch.main('hf://datasets/team/data', {str(tmp_path)!r})"
        )
        return subprocess.Popen([sys.executable, "-c", code], env=os.environ | hub.variables, stdout=subprocess.PIPE)

    hub.flowing.clear()
    both = [fetching("one"), fetching("other")]
    until(lambda: len(hub.downloads) > len(set(hub.downloads)))
    hub.flowing.set()
    folders = [Path(process.communicate()[0].decode().splitlines()[-1]) for process in both]
    assert [{name: (folder / name).read_text() for name in hub.files} for folder in folders] == [hub.files] * 2
