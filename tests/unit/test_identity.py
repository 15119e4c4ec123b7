"""Which job each try of a flow run arrives at."""

import pytest

from prefect_trainer import InvalidJob, Job, TrainerError, resolve
from prefect_trainer.lifecycle.run import identity
from prefect_trainer.state.records import Origin
from support.runs import IndexInMemory


@pytest.fixture
def index():
    return IndexInMemory()


@pytest.fixture
def take(index):
    calls = iter(range(1000))

    def take(count, above=(), tasks=(), backend="process", **fields):
        """The id that a call of `train` gets, in this try of the root run."""
        origin = Origin(workspace="w", lineage=[("root", count), *above, (f"train-{next(calls)}", 1)], tasks=tasks)
        job = Job(**{"script": "train.py", **fields})
        with identity.taking(job, resolve.backend(backend), identity.Caller(origin, index)) as (entry, _):
            return entry.id

    return take


def test_equal_jobs_are_told_apart_by_their_order(take):
    first = [take(1), take(1)]
    assert [take(2), take(2)] == first
    assert len({*first, take(2)}) == 3


@pytest.mark.parametrize(
    "edit", [{"timeout": "9h"}, {"retries": 4}, {"resources": {"memory": "8Gi"}}, {"labels": ["a=b"]}]
)
def test_a_job_with_other_limits_is_the_same_job(take, edit):
    assert take(1) == take(2, **edit)


@pytest.mark.parametrize(
    "edit", [{"args": [1]}, {"nodes": 2}, {"resources": {"gpus": 1}}, {"env": ["A=b"]}, {"backend": "docker"}]
)
def test_a_job_with_other_work_is_another_job_unless_it_has_the_same_key(take, edit):
    assert take(1) != take(2, **edit)
    if "backend" not in edit:
        assert take(2, key="k") == take(2, key="k") == take(3, key="k", **edit) != take(3, key="other")


def test_a_roles_limits_may_differ_too(take):
    assert take(1, roles={"a": {}}) == take(2, roles={"a": {"resources": {"cpus": 2}}})


def test_jobs_that_differ_only_in_limits_each_find_their_own_in_any_order(take):
    short, long = take(1, timeout="1h"), take(1, timeout="9h")
    assert (take(2, timeout="9h"), take(2, timeout="1h")) == (long, short)
    assert len({take(3, timeout="5h"), take(3, timeout="9h"), take(3, timeout="1h")}) == 3


def test_a_retry_frees_only_the_jobs_below_what_was_retried(take):
    one, other = take(1, above=[("one", 1)]), take(1, tasks=[("task", 1)])
    assert (take(1, tasks=[("task", 2)]), take(1, above=[("one", 2)])) == (other, one)
    assert take(1, above=[("third", 2)]) not in (one, other)


def test_one_try_cannot_give_a_key_to_two_different_jobs(take):
    take(1, above=[("one", 1)], key="k", args=[0.1])
    with pytest.raises(InvalidJob, match="key: this try"):
        take(1, above=[("other", 1)], key="k", args=[0.2])


def test_a_key_cannot_move_to_another_kind_of_backend(take):
    job_id = take(1, key="k")
    with pytest.raises(InvalidJob, match=f"key: .* `resume: {job_id}`"):
        take(2, key="k", backend="docker")


def test_two_machines_that_take_equal_jobs_at_once_get_one_each(take, index, monkeypatch):
    theirs, stale = take(1), [[]]
    monkeypatch.setattr(index, "entries", lambda *a, real=index.entries: stale.pop() if stale else real(*a))
    assert take(1) != theirs


def test_an_index_that_takes_nothing_is_an_error(take, index, monkeypatch):
    monkeypatch.setattr(index, "add", lambda _: False)
    with pytest.raises(TrainerError, match="Was that deleted"):
        take(1)


def test_an_entry_holds_no_secret_and_a_refused_job_leaves_none(index):
    job = Job(script="train.py", env={"HF_TOKEN": "hunter2hunter2"}, output="s3://me:hunter2/hunter2@bucket/a")
    caller = identity.Caller(Origin(workspace="w", lineage=[("root", 1)]), index)
    with pytest.raises(InvalidJob), identity.taking(job, resolve.backend("process"), caller):
        assert "hunter2" not in index.entries()[0].model_dump_json()
        raise InvalidJob("refused")
    assert index.entries() == []
