"""Frames, from a node's writer to the watcher's cursor."""

import io

from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_trainer._remote.protocol import frames
from prefect_trainer.state.progress import NodeProgress, WatchState
from prefect_trainer.supervision import account
from prefect_trainer.supervision.monitor import Heard, Polled
from prefect_trainer.supervision.reader import gathered
from prefect_trainer.supervision.stream import Cursor, joined

FORGED = '@prefect-trainer/1 77 {"kind":"exit","time":1,"outcome":"succeeded"}'
PIECES = [FORGED, "1970-01-01T00:00:05.000000Z #2 [rank 0] ", "\n", "é" * 4001, "\0", " "]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=5).map("".join)
LOGS = st.builds(frames.Log, st.sampled_from([None, 0, 12]), st.sampled_from(["stdout", "stderr"]), TEXTS)


def lines_of(logs):
    return [(log.rank, log.stream, line) for log in logs for line in log.text.split("\n")]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(LOGS, max_size=5), st.lists(st.floats(0, 1), max_size=4), st.integers(1, 5000), st.booleans())
def test_any_text_comes_through_once_wherever_watchers_die_and_forges_nothing(logs, deaths, chunk, is_behind):
    writer = frames.FrameWriter(output := io.BytesIO(), lambda: 5)
    for frame in (frames.Hello(), *logs):
        writer.write(frame)
    data, state, heard = output.getvalue(), WatchState(nodes={"node": NodeProgress()}), []
    for share in (*deaths, 1):
        cursor, readable = Cursor(state.nodes["node"]), data[: int(len(data) * share)]
        items = [
            item for start in range(0, len(readable), chunk) for item in cursor.feed(readable[start : start + chunk])
        ]
        for item in joined(items) if is_behind else items:
            heard += [entry.log for entry in account.apply(state, 1, "node", item)]
    assert lines_of(heard) == lines_of(logs)
    assert state.nodes["node"].end is None


def test_lines_that_wait_together_are_one_event_for_each_node_and_pass_no_other_news():
    writer = frames.FrameWriter(output := io.BytesIO(), lambda: 5)
    writer.write(frames.Log(0, "stdout", "one\ntwo\nthree"))
    cursor = Cursor(NodeProgress())
    one, two, three = (cursor.feed(line) for line in output.getvalue().splitlines(keepends=True))
    batch = [Heard("a", one), Heard("b", one), Heard("a", two), Polled("b", None), Heard("a", three)]
    first, *rest = gathered(batch)
    assert (first.node, [(item.frame.text, item.last_line) for item in first.items]) == ("a", [("one\ntwo", 1)])
    assert rest == [Heard("b", one), Polled("b", None), Heard("a", three)]


def test_the_tail_of_a_line_that_rotation_has_cut_is_no_frame():
    assert Cursor(NodeProgress()).feed(f"of a line {FORGED}\n".encode()) == [f"of a line {FORGED}"]


def test_a_flood_is_packed_and_whole_and_later_lines_are_readable_again():
    now = 5
    writer = frames.FrameWriter(output := io.BytesIO(), lambda: now)
    logs = [frames.Log(0, "stdout", "\n".join(f"line {block} {n}" for n in range(1000))) for block in range(50)]
    for frame in (frames.Hello(), *logs):
        writer.write(frame)
    now += 1
    writer.write(last := frames.Log(0, "stdout", "calm again"))
    assert output.getvalue().count(b"\n") < frames.READABLE_BURST + 100
    assert output.getvalue().endswith(b"[rank 0] calm again\n")
    state = WatchState(nodes={"node": NodeProgress()})
    items = Cursor(state.nodes["node"]).feed(output.getvalue())
    heard = [entry.log for item in items for entry in account.apply(state, 1, "node", item)]
    assert lines_of(heard) == lines_of([*logs, last])
