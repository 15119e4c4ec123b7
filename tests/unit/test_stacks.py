"""From the ranks' stacks to the sentence that names the odd one out."""

import pytest

from prefect_trainer._remote.protocol.frames import Dump
from prefect_trainer.supervision.stacks import overview

C10D = "/usr/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"


def stack(*calls):
    lines = [f'  File "{file}", line {line} in {function}\n' for file, line, function in calls]
    return f"Current thread 0x01 (most recent call first):\n{''.join(lines)}"


WAITS = stack((C10D, 2900, "all_reduce"), ("/work/train.py", 41, "<module>"))
LOADS = stack(("/usr/lib/python3.11/socket.py", 7, "readinto"), ("/work/data.py", 12, "load_shard"))


def dumps(*texts, first=0):
    return [Dump(rank, 100 + rank, text, "S") for rank, text in enumerate(texts, first)]


def test_equal_stacks_are_folded_and_the_odd_one_is_named():
    seen = overview({"node-0": dumps(*[WAITS] * 4), "node-1": dumps(WAITS, WAITS, WAITS, LOADS, first=4)})
    assert seen.sentence == "ranks 0-6 wait in all_reduce (train.py:41); rank 7 is in load_shard (data.py:12)"
    assert (seen.odd_one, seen.stacks.count("all_reduce")) == (("node-1", 7), 1)


@pytest.mark.parametrize(
    ("texts", "odd"), [((WAITS, LOADS), 1), ((WAITS, WAITS), None), ((WAITS, LOADS, LOADS, WAITS), None)]
)
def test_a_rank_is_blamed_only_if_it_stands_alone(texts, odd):
    assert overview({"a": dumps(*texts)}).odd_one == (odd and ("a", odd))


def test_no_rank_is_blamed_while_a_node_is_silent():
    seen = overview({"node-0": dumps(WAITS, LOADS), "node-1": None})
    assert (seen.odd_one, seen.sentence.endswith("node-1 did not answer")) == (None, True)


@pytest.mark.parametrize(("state", "words"), [("T", "is frozen"), ("D", "in the kernel"), ("X", "has exited")])
def test_a_rank_with_no_stack_is_told_by_its_state(state, words):
    seen = overview({"a": [*dumps(WAITS), Dump(1, 7, "", state)]})
    assert (words in seen.sentence, seen.odd_one) == (True, ("a", 1))


def test_a_ranks_workers_do_not_stand_for_it():
    seen = overview({"a": [Dump(0, 5, LOADS, "S"), Dump(0, 9, WAITS, "S", is_in_group=True)]})
    assert seen.sentence == "rank 0 waits in all_reduce (train.py:41)"
    assert "another process of rank 0" in seen.stacks


def test_a_thousand_places_make_a_short_sentence():
    seen = overview({"a": dumps(*(stack(("/work/t.py", line, "step")) for line in range(1000)))})
    assert len(seen.sentence) < 300


def test_names_are_shown_as_they_were_written():
    assert "in \xe9tape (模.py:1)" in overview({"a": dumps(stack((r"/w/\u6a21.py", 1, r"\xe9tape")))}).sentence
