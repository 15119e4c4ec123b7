"""The head's decision on a restart in place, and how a late watcher reads the attempts that followed."""

import io
from dataclasses import replace

import pytest

from prefect_trainer._remote.agent import messages as gang
from prefect_trainer._remote.agent import restart
from prefect_trainer._remote.agent.head.restarts import Restarts
from prefect_trainer._remote.protocol.frames import Exit, Fault, FrameWriter, Hello, Log
from prefect_trainer._remote.protocol.retries import RetryState
from prefect_trainer.engines import Launch
from prefect_trainer.state.progress import WatchState
from prefect_trainer.supervision import account, monitor
from prefect_trainer.supervision.stream import Cursor
from support.simulation.jobs import WORKSPACE, plan_of

SAVED = "step-00000004-1-attempt-1"


def decide(*ends, state=None, is_unproven=False, **fields):
    """For a gang of two that resumed from `SAVED`. Gives the head's answer to each node's end."""
    plan = plan_of(2, 0, **fields)
    launch = Launch(plan, WORKSPACE, 2, {}, retries=state or RetryState(), restarts_in_place=True)
    head = Restarts(launch.node_spec(plan.groups[0], 0), 2, SAVED)
    return [head.hear(node, ended, SAVED, is_unproven) for node, ended in enumerate(ends)]


def ended(status=None, message="", time=0, step=None, can_stay=True):
    faults = [Fault(0, time, status, message)] if status else []
    return restart.summary(Exit("failed" if status else "aborted", faults=faults), can_stay, step, ran_for=1)


def test_the_head_waits_for_every_node_and_spends_one_retry():
    first, second = decide(ended(-9, step=5), ended(), retries=2)
    assert (first, second.delay) == (None, 0)
    assert second.retries == {"spent": {"retries": 1}, "without_progress": 0, "failed_resumes": {}}


def test_a_node_that_cannot_stay_ends_the_wait_and_no_second_answer_follows():
    first, second = decide(ended(1, can_stay=False), ended(), retries=2)
    assert (first.retries, second) == (None, None)


def test_a_spent_budget_gives_no_restart():
    assert decide(ended(1), ended(), retries=2, state=RetryState({"retries": 2})) == [None, None]


@pytest.mark.parametrize(("own", "is_restarted"), [(3, False), (1, True)])
def test_the_exit_code_that_counts_is_that_of_the_cause_and_not_of_a_peer_that_failed_sooner(own, is_restarted):
    peer = ended(4 - own, "Connection closed by peer", time=1)
    ends = peer, ended(own, time=2)
    assert bool(decide(*ends, retries=1, no_retry_exit_codes=(3,))[1].retries) == is_restarted


def test_a_checkpoint_from_which_two_attempts_got_no_further_is_skipped_and_the_delay_grows():
    state, delays = RetryState(), []
    for _ in range(2):
        decision = decide(ended(1, step=4), ended(), retries=5, state=state)[1]
        assert not state.skipped
        state = RetryState(**decision.retries)
        delays.append(decision.delay)
    assert (state.skipped, delays) == ([SAVED], [1, 2])


def test_a_decision_travels_as_json():
    for message in (ended(), replace(ended(-9), step=3), gang.Restart({"spent": {}}, 2)):
        fields = gang.Envelope(1, 0, message).fields() | {"message": vars(message)}
        assert vars(gang.Envelope.parse(fields).message) == vars(message)


def output_of(*attempts):
    """A node's output. Each attempt but the last ends with a restart."""
    frames = FrameWriter(stream := io.BytesIO())
    for attempt in attempts:
        frames.write(Hello(attempt))
        frames.write(Log(0, "stdout", f"in {attempt}"))
        is_last = attempt == attempts[-1]
        frames.write(Exit("succeeded" if is_last else "failed", attempt=attempt, waits_at="" if is_last else "here"))
    return stream.getvalue().splitlines(keepends=True)


def read_attempt(attempt, state, outputs):
    watcher, lines = monitor.Monitor(plan_of(2, 0), attempt, state, now=1), []
    for name, output in outputs.items():
        actions = watcher.step(monitor.Heard(name, Cursor(state.nodes[name], attempt).feed(b"".join(output))), now=1)
        lines += [each.log.text for each in actions if isinstance(each, account.Lines) and "in " in each.log.text[:3]]
    for now in range(2, 60):
        assert monitor.Do.KILL not in watcher.step(monitor.Tick(), now)
    assert watcher.phase is monitor.Phase.OVER
    return lines, [node.end.outcome for node in state.nodes.values()]


@pytest.mark.parametrize("rotated_away", [0, 3, 8])
def test_a_late_watcher_gives_each_attempt_its_own_lines_and_end_whatever_one_log_has_lost(rotated_away):
    outputs = {"node-0": output_of(1, 2, 3), "node-1": output_of(1, 2, 3)[rotated_away:]}
    state, seen = WatchState().for_next_attempt(list(outputs)), []
    for attempt in (1, 2, 3):
        seen.append(read_attempt(attempt, state, outputs))
        for node in state.nodes.values():
            node.end = None
    assert seen[0] == ((["in 1"], ["failed", "aborted"]) if rotated_away else (["in 1"] * 2, ["failed"] * 2))
    assert seen[2] == (["in 3"] * (1 if rotated_away > 6 else 2), ["succeeded"] * 2)


def test_a_node_whose_end_is_not_in_its_log_is_not_killed_once_its_peer_has_said_that_the_gang_restarts():
    outputs = {"node-0": output_of(1, 2), "node-1": output_of(1, 2)[4:5]}
    state = WatchState().for_next_attempt(list(outputs))
    assert read_attempt(1, state, outputs)[1] == ["failed", "aborted"]


@pytest.mark.parametrize(("message", "is_skipped"), [("EOFError", True), ("CUDA out of memory", False)])
def test_a_checkpoint_that_may_be_half_written_is_not_blamed_for_a_lack_of_memory(message, is_skipped):
    decision = decide(ended(1, message), ended(), retries=1, is_unproven=True)[1]
    assert RetryState(**decision.retries).skipped == [SAVED] * is_skipped
