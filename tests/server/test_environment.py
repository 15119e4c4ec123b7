"""Variables, files, secrets and wrappers, as the nodes and everyone else see them."""

import json
import os
import re
import shutil
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from prefect import flow
from prefect.blocks.system import Secret

from prefect_trainer import InvalidJob, Job, JobFailed, node, tasks
from prefect_trainer.local.home import home
from support import docs
from support.runs import Run
from support.sites import CONTAINERS
from support.waiting import missing, until

pytestmark = pytest.mark.on("process", *CONTAINERS)
# With characters that repr, JSON and URLs each write in their own way. No form of it lacks the mark.
MARKER = "9f8e7d6c5b"
SECRET = f'to"k/e\\n-é-{MARKER}'


@pytest.fixture
def secret(prefect_server):
    name = f"token-{uuid.uuid4().hex}"
    Secret(value=SECRET).save(name)
    return name


def look():
    return {
        "env": dict(os.environ),
        "file": Path("conf/é.txt").read_text("utf-8"),
        "ran": subprocess.getoutput("./run"),
    }


def leak(fail=False, wait=False):
    from urllib.parse import quote

    token = os.environ["TOKEN"]
    print("plain", token, "repr", [token], "json", json.dumps(token), "url", quote(token, safe=""))
    for piece in (b"split ", token.encode()[:-5], token.encode()[-5:], b"\n"):
        os.write(2, piece)
        time.sleep(0.05)
    node.report(step=1, **{token: 1, "note": token})
    while wait and not os.path.exists("go"):
        time.sleep(0.05)
    if fail:
        raise PermissionError(f"rejected {token}")
    return {"length": len(token), "nested": [{token: token}]}


def files_with_the_secret():
    return [path for path in home().rglob("*") if path.is_file() and MARKER.encode() in path.read_bytes()]


def test_a_node_gets_the_variables_and_files_that_the_job_names(site, monkeypatch):
    ours = {"WANDB_PROJECT": "a b", "WANDB_MODE": "copied", "UNASKED": "1", "https_proxy": "http://127.0.0.1:9"}
    for name, value in ours.items():
        monkeypatch.setenv(name, value)
    text = "$HOME $(id) 'q' \"é\"\nline"
    env = {"TEXT": text, "EMPTY": "", "NUMBER": 3, "WANDB_MODE": "given", "LOGS": "${TRAINER_OUTPUT_DIR}/logs"}
    files = {"conf/é.txt": text, "run": "#!/bin/sh\necho ran"}
    found = site.run(look, env=env, copy_env=["WANDB_*"], files=files).value
    logs = found["env"]["TRAINER_OUTPUT_DIR"] + "/logs"
    assert found["env"].items() >= (env | {"NUMBER": "3", "LOGS": logs, "WANDB_PROJECT": "a b"}).items()
    assert (found["file"], found["ran"]) == (text, "ran")
    unasked = {"UNASKED", "https_proxy", "PREFECT_TRAINER_HOME"}
    assert unasked & found["env"].keys() == (unasked if site.name == "process" else set())


@pytest.mark.slow_on("process")
def test_a_detached_jobs_secret_reaches_its_nodes_on_every_attempt_and_nothing_else(site, secret):
    client = site.client()
    job = site.job(leak, kwargs={"wait": True}, secrets={"TOKEN": secret})
    assert MARKER not in json.dumps(client.dry_run(job), default=str)
    job_id = client.submit(job.model_copy(update={"retry_delay": "0s"}))
    site.wait_for_line(job_id, "split")
    assert MARKER not in repr(site.engine.jobs()[job_id])
    site.kill_node(job_id, "node-0")
    site.wait_for_line(job_id, "split", attempt=2)
    site.touch(job_id, "go")
    result = client.wait(job_id)
    assert result.value == {"length": len(SECRET), "nested": [{"***": "***"}]}
    assert sorted(site.lines(job_id, attempt=2)) == ["plain *** repr ['***'] json \"***\" url ***", "split ***"]
    assert MARKER not in result.model_dump_json()
    assert not files_with_the_secret()


@pytest.mark.on(*CONTAINERS)
def test_a_secret_that_the_images_entry_point_prints_is_masked_or_left_out(site, secret):
    image = site.build('COPY log-in /\nENTRYPOINT ["/log-in"]', {"log-in": '#!/bin/bash\necho "key $TOKEN"\nexec "$@"'})
    job = site.job(command=["true"], image=image, secrets={"TOKEN": secret})
    assert site.lines(site.client().run(job).id) == ["key ***"]

    @flow
    def launch_only():
        handle = tasks.create_network(tasks.prepare_job(job, site.backend), site.backend)
        return tasks.launch_nodes(handle, site.backend)

    handle = launch_only()
    Secret.delete(secret)
    site.client().stop(handle.id)
    assert site.lines(handle.id) == ["(a line is left out: the secrets to mask could not be read)"]
    assert not files_with_the_secret()


@pytest.mark.on("process")
def test_prefect_never_holds_a_secret_that_a_job_prints_reports_and_raises(site, secret):
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.filters import ArtifactFilter, LogFilter, TaskRunFilter

    from prefect_trainer import train

    job = site.job(leak, kwargs={"fail": True}, secrets={"TOKEN": secret})
    state = train(job, site.backend, return_state=True)
    with pytest.raises(JobFailed, match=r"PermissionError: rejected \*\*\*") as caught:
        state.result()
    run = {"any_": [state.state_details.flow_run_id]}
    with get_client(sync_client=True) as api:
        until(lambda: "Finished in state Failed" in Run.of(state).log())
        logs = api.read_logs(LogFilter(flow_run_id=run))
        artifacts = api.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id=run))
        runs = [api.read_flow_run(run["any_"][0]), *api.read_task_runs(task_run_filter=TaskRunFilter(flow_run_id=run))]
    assert "plain ***" in repr(logs)
    assert any("rejected" in str(artifact.data) for artifact in artifacts)
    assert MARKER not in "".join(item.model_dump_json() for item in (*logs, *artifacts, *runs, caught.value.result))
    assert not files_with_the_secret()


@pytest.mark.on("process")
def test_a_copied_variable_is_never_stored_and_is_masked_if_it_looks_secret(site, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("HARMLESS", MARKER)
    job = site.job(leak, copy_env=["TOKEN", "HARMLESS"])
    assert MARKER not in json.dumps(site.client().dry_run(job), default=str)
    assert site.client().run(job).value["nested"] == [{"***": "***"}]
    assert not files_with_the_secret()


@pytest.mark.on("process")
@pytest.mark.usefixtures("prefect_server")
@pytest.mark.parametrize("name", ["no-such-block", SECRET])
def test_a_missing_secret_is_refused_without_repeating_what_was_given(site, name):
    with pytest.raises(InvalidJob, match=r"secrets\.TOKEN: there is no Secret block") as caught:
        site.run(leak, secrets={"TOKEN": name})
    assert name not in str(caught.value)


def make_folders():
    for number in range(3 + int(os.environ["RANK"])):
        os.mkdir(f"made-{os.environ['RANK']}-{number}")
    return int(os.environ["RANK"])


def portable_strace(folder):
    """This machine's strace with its libraries, to be given to any image as the input `tools`."""
    if not (strace := shutil.which("strace")):
        missing("strace is not installed; run .ci/tools/server.sh")
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", strace], text=True))
    folder.mkdir()
    for path in (strace, *libraries):
        shutil.copy(path, folder)
    tools = "${TRAINER_INPUT_TOOLS}"
    return [f"{tools}/{next(folder.glob('ld-*')).name}", "--library-path", tools, f"{tools}/strace"]


@pytest.mark.parametrize("runtime", ["plain", pytest.param("torch-distributed", marks=pytest.mark.slow)])
def test_each_process_runs_under_the_profiler_and_its_report_is_in_the_output(site, tmp_path, runtime):
    wrapper = portable_strace(tmp_path / "tools")
    wrapper += ["-c", "-e", "trace=/^mkdir", "-U", "calls,name", "-o", "${TRAINER_OUTPUT_DIR}/${TRAINER_RANK}.txt"]
    fields = {"inputs": {"tools": str(tmp_path / "tools")}, "env": {"PYTHONDONTWRITEBYTECODE": "1"}}
    result = site.run(make_folders, torch=runtime != "plain", nodes=2, processes_per_node=2, wrapper=wrapper, **fields)
    assert result.values == [0, 1, 2, 3]
    reports = [(site.output(result) / f"{rank}.txt").read_text() for rank in range(4)]
    assert [int(re.search(r"(\d+) mkdir", report)[1]) for report in reports] == [3, 4, 5, 6]


@pytest.mark.on("process")
def test_an_error_under_a_wrapper_is_the_ranks_own_and_a_missing_wrapper_is_named(site, tmp_path):
    wrapper = [*portable_strace(tmp_path / "tools"), "-c", "-o", "report.txt"]
    result = site.fail(leak, wrapper=wrapper, inputs={"tools": str(tmp_path / "tools")})
    assert (result.failure.kind, result.failure.message) == ("error", "KeyError: 'TOKEN'")
    assert "total" in (site.output(result) / "work" / "report.txt").read_text()
    failure = site.fail(leak, wrapper=["no-such-profiler"]).failure
    assert failure.kind == "setup"
    assert "no-such-profiler" in failure.message


@pytest.mark.on("process")
def test_the_documented_jobs_are_accepted(site, prefect_server):
    [saving] = docs.blocks("data.md", "python")
    exec(saving, {})
    Path("train.py").touch()
    Path("requirements.txt").write_text("peft")
    Path("data").mkdir()
    Path("Dockerfile").write_text(f"FROM {site.image('python') or 'python'}")
    examples = docs.blocks("data.md", "yaml")
    assert examples
    for example in examples:
        Path("job.yaml").write_text(example)
        assert "train.py" in site.client().dry_run(Job.from_file("job.yaml"))["code"]["files"]
