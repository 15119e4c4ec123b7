"""Jobs and job files: what is refused, and what arrives as it was typed."""

import json
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_trainer import Client, InvalidJob, Job
from prefect_trainer.lifecycle.run.identity import slug
from prefect_trainer.spec.units import format_duration, format_size, seconds, size_in_bytes
from support.docs import blocks

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_TRAINER_HOME", str(tmp_path / "home"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("train.py").write_text("def fit(): pass")


def load(content, name="job.yaml"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Job.from_file(name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("script: train.py\nnode: 2", "job.yaml: node: unknown field. Did you mean 'nodes'?"),
        ("script: train.py\ngpus: 2", "job.yaml: gpus: unknown field. Did you mean 'resources.gpus'?"),
        (
            "script: train.py\nresources: {memroy: 1g}",
            "job.yaml: resources: memroy: unknown field. Did you mean 'memory'?",
        ),
        ("script: gone.py", "gone.py does not exist"),
        ("function: train.py:nothing", "has no 'nothing'"),
        ("script: train.py\nmodule: train", "job.yaml: script and module: give only one"),
        ("nodes: 2", "job.yaml: nothing to run"),
        ("script: train.py\nnodes: 0", "job.yaml: nodes: expected greater than or equal to 1"),
        ("script: train.py\nnodes: two", "job.yaml: nodes: expected a valid integer"),
        ("script: train.py\nnodes: 100000", "less than or equal to 1000"),
        ("script: train.py\nnodes: 1\nnodes: 2", "job.yaml: line 3: nodes: duplicate key"),
        ("script: train.py\nenv:\n  A: 1\n  A: 2", "job.yaml: line 4: A: duplicate key"),
        ("script: train.py\nargs: --lr 3", "job.yaml: args: expected a list"),
        ("script: train.py\nkwargs: {a: 1}", "job.yaml: kwargs: only a function takes them"),
        ("script: train.py\ntimeout: soon", "job.yaml: timeout: 'soon' is not a duration"),
        ("script: train.py\ntimeout: 1:30", "is not a duration"),
        ("script: train.py\nresources: {memory: 512}", "resources.memory: '512' is only 512 bytes"),
        ("script: train.py\nruntime: torch", "job.yaml: runtime: 'torch' is unknown"),
        ("script: train.py\nfiles: {../x: y}", "job.yaml: files: '../x' must be a relative path"),
        ("script: train.py\nmounts: [.:/data]", "job.yaml: mounts: the process backend has no containers"),
        ("script: train.py\nresume: true", "job.yaml: resume: needs `output`"),
        ("script: train.py\noutput: train.py", "job.yaml: output: cannot write to"),
        ("name:\xa0x\nscript: train.py", "Line 1 has a no-break space"),
        ("script: train.py\nenv:\n\tA: 1", "Line 3 is indented with a tab"),
        ("script: [", "job.yaml: line 1: not valid YAML"),
        ("script: !!python/object:os.system x", "the tag"),
        ("- train.py", "job.yaml: expected fields"),
        ("", "job.yaml: expected one document, found an empty file"),
        ("script: train.py\n---\nscript: train.py", "found 2"),
        pytest.param("name: " + "x" * 2**20, "larger than the limit", id="huge"),
        pytest.param(
            "a: &a [x]\n"
            + "".join(f"{n}: &{n} [{f'*{p},' * 9}]\n" for p, n in zip("abcdefghi", "bcdefghij", strict=True)),
            "aliases expand",
            id="aliases",
        ),
    ],
)
def test_a_bad_job_is_refused_with_file_field_and_cause_before_anything_starts(text, expected):
    Path("job.yaml").write_text(text)
    client = Client("process")
    with pytest.raises(InvalidJob) as caught:
        client.run("job.yaml")
    assert expected in str(caught.value)
    assert str(caught.value).startswith("job.yaml: ")
    assert not client.list()


def test_args_and_env_arrive_as_typed():
    typed = ["007", "3.10", "no", "True", "1e3", "0x1F", "1_000", "12:30", "2024-01-02", "null", "~"]
    job = load(
        f"script: train.py\nname: 1.50\nargs: [{', '.join(typed)}]\nenv:\n"
        + "".join(f"  V{i}: {t}\n" for i, t in enumerate(typed))
    )
    assert (job.name, job.args, list(job.env.values())) == ("1.50", typed, typed)
    assert {type(text) for text in (*job.args, *job.env.values(), *job.env, job.name)} == {str}


def test_kwargs_are_json_values():
    job = load(
        "function: train.py:fit\nkwargs: {lr: 1e-3, n: 3, flag: true, word: no, id: 007, quoted: '3', none: null, "
        "deep: [{a: .5}]}"
    )
    assert job.kwargs == {
        "lr": 0.001,
        "n": 3,
        "flag": True,
        "word": "no",
        "id": "007",
        "quoted": "3",
        "none": None,
        "deep": [{"a": 0.5}],
    }
    with pytest.raises(InvalidJob, match="kwargs: holds a set"):
        Job(function=print, kwargs={"a": {1}})


CLEAN = """name: é
script: train.py
args: [3.10]
nodes: 2
resources:
  memory: 4Gi
files:
  a.txt: |
    one
    two
"""


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("4Gi", "4g").replace("nodes: 2", "nodes: '2'"),
        "---\n" + CLEAN.replace("4Gi", "4096 MB") + "timeout:\nenv:\n...\n",
        "<<: {nodes: 5, name: é}\n" + CLEAN.replace("name: é\n", ""),
    ],
)
def test_a_file_as_people_save_it_is_the_same_job(content):
    assert load(content).model_dump() == load(CLEAN).model_dump()


def test_a_json_file_is_the_same_job_and_refuses_duplicates_too():
    text = '{\n\t"name": "é", "script": "train.py", "args": [3.10], "nodes": 2, "resources": {"memory": "4g"}, '
    text += '"files": {"a.txt": "one\\ntwo\\n"}}'
    assert load(text.encode("utf-8-sig"), "job.json").model_dump() == load(CLEAN).model_dump()
    with pytest.raises(InvalidJob, match=r"job.json: nodes: duplicate key"):
        load('{"nodes": 1, "nodes": 2}', "job.json")


def test_relative_paths_start_from_the_files_folder():
    Path("sub").mkdir()
    job = load(
        "script: a.py\noutput: out\ninputs: {data: ../d}\nmounts: ['./m:/m:ro']\npackages: req.txt", "sub/job.yaml"
    )
    here = Path.cwd()
    assert [job.script, job.output, job.inputs["data"], *job.packages] == [
        str(here / path) for path in ("sub/a.py", "sub/out", "d", "sub/req.txt")
    ]
    assert f"src={here}/sub/m," in job.mounts[0]


def test_sizes_and_durations_are_normalised():
    job = Job(
        timeout="90m", stall_timeout=90, grace_period=timedelta(days=365), resources={"shm": "1.5g", "cpus": "500m"}
    )
    assert (job.timeout, job.stall_timeout, job.grace_period) == ("1h30m", "1m30s", "365d")
    assert (job.resources.shm, job.resources.cpus) == ("1536Mi", 0.5)


def test_a_job_that_was_changed_is_checked_again():
    job = Job(script="train.py")
    job.nodes = 0
    with pytest.raises(InvalidJob, match="nodes"):
        Client().run(job)


def test_a_job_with_a_callable_has_a_schema_and_a_json_form():
    assert json.loads(Job(function=json.loads).model_dump_json())["function"] == "json:loads"
    assert "function" in Job.model_json_schema()["properties"]


def test_the_docs_job_file_is_a_good_one():
    job = load(blocks("jobs.md", "yaml")[0])
    assert Client("process").dry_run(job)["runs"]["node"][1:3] == ["train.py", "--epochs"]


@seeded
@given(st.integers(2**20, 2**50), st.integers(0, 10**12))
def test_sizes_and_durations_survive_being_written(size, milliseconds):
    assert size_in_bytes(format_size(size)) == size
    assert seconds(format_duration(milliseconds / 1000)) == milliseconds / 1000


@seeded
@given(st.text())
def test_any_name_gives_a_host_name(name):
    import re

    assert re.fullmatch(r"[a-z]([a-z0-9-]{0,20}[a-z0-9])?", slug(name))


@seeded
@given(
    st.dictionaries(
        st.sampled_from(list(Job.model_fields)),
        st.recursive(
            st.none() | st.booleans() | st.floats() | st.text(max_size=8),
            lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
            max_leaves=4,
        ),
        max_size=3,
    )
)
def test_any_value_in_any_field_is_taken_or_refused_by_name(fields):
    try:
        job = Job(**fields)
    except InvalidJob as error:
        assert any(name in str(error) for name in fields)
    else:
        assert Job(**job.model_dump()).model_dump_json() == job.model_dump_json()


@pytest.mark.parametrize(
    "typed",
    [
        "FOO=a b\r\n\nSEED = 042\n",
        "FOO='a b'\nSEED=042",
        '{"FOO": "a b", "SEED": "042"}',
        "FOO: a b\nSEED: 042",
        ["FOO=a b", "SEED=042"],
    ],
)
def test_a_mapping_may_be_typed_as_text(typed):
    assert Job(env=typed).env == {"FOO": "a b", "SEED": "042"}


def test_text_for_keyword_arguments_is_typed_as_in_a_file():
    assert Job(kwargs="lr=1e-3\nname='7'").kwargs == Job(kwargs='{"lr": 0.001, "name": "7"}').kwargs
    assert Job(kwargs="lr=1e-3").kwargs == {"lr": 0.001}


@pytest.mark.parametrize(
    ("typed", "cause"),
    [("FOO", "expected NAME=value"), ("A=1 B=2", "another NAME="), ("A=1\nA=2", "duplicate"), ('{"A": ', "not valid")],
)
def test_text_that_is_no_mapping_is_refused_by_name(typed, cause):
    with pytest.raises(InvalidJob, match=f"^env: .*{cause}"):
        Job(env=typed)


def test_a_space_at_the_end_of_a_path_is_shown():
    with pytest.raises(InvalidJob, match=r"^job: there is no file '/.*/job\.yaml '$"):
        Client().dry_run("job.yaml ")
    with pytest.raises(InvalidJob, match=r"^script: '/.*/train\.py ' does not exist$"):
        Client().dry_run(Job(script="train.py ", code=False))
