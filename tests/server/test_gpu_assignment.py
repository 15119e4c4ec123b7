"""Properties of the pure choice of GPUs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_trainer.engines.common.gpus import assign
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.spec.errors import SetupError
from prefect_trainer.spec.job import Resources

PRESENT = [f"GPU-{letter}" for letter in "abcdefgh"]
asked = st.integers(0, 3) | st.just("all") | st.lists(st.integers(0, 8), min_size=1, max_size=4, unique=True)
shapes = st.lists(st.tuples(st.integers(1, 3), asked), min_size=1, max_size=3)
usables = st.lists(st.sampled_from(PRESENT), unique=True) | st.permutations(PRESENT)


def plan_of(shape):
    groups = [
        Group.model_construct(role=f"r{n}", nodes=nodes, resources=Resources(gpus=gpus))
        for n, (nodes, gpus) in enumerate(shape)
    ]
    return Plan.model_construct(groups=groups)


def named(gpus):
    return PRESENT if gpus == "all" else [PRESENT[n] if n < len(PRESENT) else "absent" for n in gpus]


def fits(shape, usable):
    lists = [(nodes, named(gpus)) for nodes, gpus in shape if not isinstance(gpus, int)]
    names = [gpu for _, gpus in lists for gpu in gpus]
    total = len(names) + sum(nodes * gpus for nodes, gpus in shape if isinstance(gpus, int))
    evenly = all(len(gpus) % nodes == 0 for nodes, gpus in lists)
    return evenly and len(set(names) & set(usable)) == len(names) and total <= len(usable)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(shapes, usables)
def test_a_gang_gets_all_that_it_asked_for_or_waits_or_is_refused(shape, usable):
    plan = plan_of(shape)
    if not fits(shape, PRESENT):
        with pytest.raises(SetupError, match=r"resources\.gpus"):
            assign(plan, PRESENT, usable)
        return
    assigned = assign(plan, PRESENT, usable)
    assert (assigned is not None) == fits(shape, usable)
    if assigned is None:
        return
    taken = [gpu for gpus in assigned.values() for gpu in gpus]
    assert len(set(taken) & set(usable)) == len(taken)
    for group, (nodes, gpus) in zip(plan.groups, shape, strict=True):
        shares = [assigned[name] for name in group.node_names()]
        assert {len(share) for share in shares} == {gpus if isinstance(gpus, int) else len(named(gpus)) // nodes}
        assert isinstance(gpus, int) or [gpu for share in shares for gpu in share] == named(gpus)
    # The next attempt offers what is held first, and must keep it.
    again = assign(plan, PRESENT, sorted(PRESENT, key=lambda gpu: gpu not in taken))
    assert {gpu for gpus in again.values() for gpu in gpus} == set(taken)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([(1, 9)], "1 node x 9 GPUs asked, but this engine has 8"),
        ([(1, [8])], "there is no GPU 8"),
        ([(3, "all")], "8 GPUs cannot be shared evenly by 3 nodes"),
        ([(1, [0, "GPU-a"])], "named twice"),
        ([(1, "all"), (1, [2])], "all GPUs for r0 and GPU 2 for r1 asked"),
    ],
)
def test_a_refusal_says_what_was_asked_and_found(shape, message):
    with pytest.raises(SetupError, match=message):
        assign(plan_of(shape), PRESENT, PRESENT)
