"""What teams bring: pyproject.toml, uv.lock, and a Dockerfile."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from prefect_trainer import InvalidJob
from prefect_trainer.state import records
from support import index, remotes

PROJECT = """
[project]
name = "my-model"
version = "1.2"
requires-python = ">=3.9"
dependencies = {dependencies}
optional-dependencies = {{ more = ["{name}"], all = ["my-model[more]"] }}
scripts = {{ my-fit = "my_model:main" }}

[tool.uv]
no-index = true
find-links = ["wheels"]
package = false
"""


@pytest.fixture
def project(site):
    Path("wheels").mkdir()
    name = Path(shutil.move(index.wheel_file(), "wheels")).name.partition("-")[0]

    def write(dependencies):
        Path("pyproject.toml").write_text(PROJECT.format(name=name, dependencies=[name] if dependencies else []))

    return write


def installs(caplog):
    return sum("Installing packages" in record.message for record in caplog.records)


@pytest.mark.on("process", "docker", "kubernetes", "ssh", "slurm")
@pytest.mark.slow_on("docker")
@pytest.mark.long
def test_a_lock_gives_its_versions_on_every_node_and_a_stale_one_is_refused(site, project):
    project(dependencies=True)
    subprocess.check_call([sys.executable, "-m", "uv", "lock", "--quiet"])
    (old,) = Path("wheels").iterdir()
    assert site.run(lambda: __import__("greeting").TEXT, packages=["uv.lock"], nodes=2).values == ["hello"] * 2
    assert (
        f"{old.name.partition('-')[0]}==1.0"
        in site.client().dry_run(site.job(command=["true"], packages="uv.lock"))["packages"]
    )
    project(dependencies=False)
    with pytest.raises(InvalidJob, match="It is stale: run `uv lock`"):
        site.run(lambda: 1, packages=["uv.lock"])


@pytest.mark.on("process")
@pytest.mark.long
def test_a_pyproject_gives_its_extras_and_names_one_that_it_lacks(site, project):
    project(dependencies=False)
    fields = {"function": lambda: __import__("greeting").TEXT}
    assert site.run(packages=["pyproject.toml[all]", "-f wheels", "--no-index"], **fields).value == "hello"
    with pytest.raises(InvalidJob, match=r"has no extra 'most'\. It has more, all"):
        site.run(packages=["pyproject.toml[most]"], **fields)


@pytest.mark.on("process", "docker")
@pytest.mark.slow_on("docker")
@pytest.mark.long
def test_the_project_itself_is_installed_with_its_programs_and_an_edit_installs_nothing(site, project, caplog):
    caplog.set_level("INFO", "prefect_trainer")
    project(dependencies=True)
    Path("src/my_model").mkdir(parents=True)
    for word in ("first", "edited"):
        main = f"print({word!r}, greeting.TEXT, importlib.metadata.version('my-model'))"
        Path("src/my_model/__init__.py").write_text(f"import greeting, importlib.metadata\ndef main(): {main}")
        result = site.run(command=["my-fit"], code=".", packages=[".", "-f wheels", "--no-index"])
        assert site.lines(result.id) == [f"{word} hello 1.2"]
    assert installs(caplog) == 1


@pytest.mark.everywhere
@pytest.mark.on("docker", "podman")
def test_a_dockerfile_is_built_once_for_each_content_with_no_ignored_file_and_no_secret(site, caplog, monkeypatch):
    caplog.set_level("INFO", "prefect_trainer")
    monkeypatch.setenv("MY_TOKEN", "not-for-a-layer")
    Path("Dockerfile").write_text(f"FROM {site.image('python')}\nCOPY . /app\nRUN env > /app/env\n")
    Path(".dockerignore").write_text("private*\n")
    Path("kept").write_text(os.urandom(4).hex())
    look = "ls /app | xargs; grep -c not-for-a-layer /app/env; :"
    for private in ("one", "two"):
        Path("private.key").write_text(private)
        result = site.run(
            command=["sh", "-c", look], image=None, dockerfile="Dockerfile", copy_env=["MY_TOKEN"], nodes=2
        )
        assert site.lines(result.id, node=1) == ["Dockerfile env kept", "0"]
    assert sum(record.message.startswith("Building") for record in caplog.records) == 1
    Path("Dockerfile").write_text(f"FROM {site.image('python')}\nRUN echo no such wheel; exit 7\n")
    failure = site.fail(command=["true"], image=None, dockerfile="Dockerfile").failure
    assert (
        failure.kind,
        "no such wheel" in failure.message,
        ": 7" in failure.message or "status 7" in failure.message,
    ) == ("setup", True, True)


@pytest.mark.on("ssh-docker")
@pytest.mark.slow
def test_over_ssh_each_host_builds_the_dockerfile(site):
    Path("Dockerfile").write_text(f"FROM {site.image('python')}\nENV WORD={(word := os.urandom(4).hex())}\n")
    result = site.run(lambda: os.environ["WORD"], image=None, dockerfile="Dockerfile", nodes=2)
    assert (result.values, result.warnings) == ([word] * 2, [])


@pytest.mark.on("kubernetes", "slurm")
@pytest.mark.slow
def test_for_a_cluster_the_dockerfile_is_built_here_and_the_job_runs_the_digest_that_was_pushed(site, tmp_path):
    """The engine and the cluster each have a network of their own, so one registry's folder is served in both."""
    address, word = f"127.0.0.1:{random.randrange(20000, 29000)}", os.urandom(4).hex()
    config = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}},
        "http": {"addr": address},
    }
    (tmp_path / "registry.yml").write_text(yaml.safe_dump(config))
    Path("Dockerfile").write_text(f"FROM {os.environ['TEST_PYTHON_IMAGE']}\nENV WORD={word}\n")
    job = site.job(lambda: os.environ["WORD"], image=None, dockerfile="Dockerfile", nodes=2)
    with pytest.raises(InvalidJob, match="Give the backend a `repository`"):
        site.client().run(job)
    settings = {"setup": ["export APPTAINER_NOHTTPS=true"]} if site.name == "slurm" else {"pull_policy": "IfNotPresent"}
    with ExitStack() as servers:
        for network in ("docker", "login" if site.name == "slurm" else site.name):
            argv = [
                "nsenter",
                f"--net=/run/netns/lab-{network}",
                remotes.tool("usr/bin/docker-registry"),
                "serve",
                tmp_path / "registry.yml",
            ]
            server = servers.enter_context(remotes.running(argv, log := tmp_path / f"{network}.log"))
            remotes.wait_for_text(log, "listening on", server)
        result = site.client(repository=f"{address}/team/jobs", **settings).run(job)
    assert result.values == [word] * 2
    assert records.load(result.id).plan.groups[0].image.startswith(f"{address}/team/jobs@sha256:")
