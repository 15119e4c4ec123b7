"""The examples of the pages on jobs and failures."""

import re
import subprocess
import sys

import pytest

from prefect_trainer import Job
from support.docs import ROOT, blocks


@pytest.mark.parametrize(("index", "printed"), [(0, "succeeded ['hello']"), (1, "succeeded")])
@pytest.mark.on("process")
def test_the_client_and_the_composed_flow_run_as_shown(site, prefect_server, index, printed):
    example = blocks("jobs.md", "python")[index]
    assert subprocess.check_output([sys.executable, "-c", example], text=True).splitlines()[-1] == printed


@pytest.mark.on("process")
def test_the_checkpoint_example_runs_as_shown(site):
    result = site.run(script="train.py", files={"train.py": blocks("failures.md", "python")[0]}, nodes=2)
    assert "step-00000005" in result.checkpoint


def test_every_field_of_a_job_is_in_the_docs():
    page = (ROOT / "docs/jobs.md").read_text()
    assert [field for field in Job.model_fields if f"`{field}`" not in page] == []


def test_every_link_in_the_docs_leads_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
