"""Input past a stated limit is refused before it takes the machine's memory."""

import pytest

from prefect_trainer import Client, InvalidJob, Job


def test_aliases_that_swell_are_refused(tmp_path):
    (tmp_path / "job.yaml").write_text(f"command: [echo, &a {'x' * 500_000}, {','.join(['*a'] * 100_000)}]")
    with pytest.raises(InvalidJob, match="limit of 8 MiB"):
        Job.from_file(tmp_path / "job.yaml")


def test_kwargs_that_are_too_deep_or_endless_are_refused(tmp_path):
    (tmp_path / "job.yaml").write_text(f"function: a:b\nkwargs: {{a: {'[' * 280}{']' * 280}}}")
    with pytest.raises(InvalidJob, match="kwargs: nested more deeply than the limit of 100"):
        Job.from_file(tmp_path / "job.yaml")
    endless = {}
    endless |= {"left": endless, "right": endless}
    with pytest.raises(InvalidJob, match="limit of 100"):
        Job(function="a:b", kwargs=endless)


def test_more_nodes_than_one_machine_holds_are_refused():
    with pytest.raises(InvalidJob, match="nodes: 1000 is more than the process backend's limit of 256"):
        Client("process").run({"command": ["true"], "runtime": "plain", "nodes": 1000})
