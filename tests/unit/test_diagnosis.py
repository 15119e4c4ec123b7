"""Choosing the cause and the next retry, for the ends that cannot be brought about on demand."""

import pytest

from prefect_trainer import Job
from prefect_trainer._remote.protocol.frames import Exit, Fault, Saved
from prefect_trainer._remote.protocol.retries import FailedAttempt, RetryState
from prefect_trainer.catalog.lookup import find_runtime
from prefect_trainer.planning.plan import policy_of
from prefect_trainer.planning.planner import make_blueprint
from prefect_trainer.spec.result import Failure
from prefect_trainer.spec.runtime import CatalogSettings
from prefect_trainer.state.progress import NodeEnd, NodeProgress, WatchState
from prefect_trainer.supervision import account
from prefect_trainer.supervision.diagnosis import Ending, diagnose
from prefect_trainer.supervision.retries import failed_attempt
from prefect_trainer.supervision.stream import Framed

PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.213.0.3]:40614"


def raised(message, at):
    return NodeEnd(exit_report=Exit("failed", faults=[Fault(0, at, 1, message, traceback=message)]))


def cause(*ends):
    job = Job(command=["true"], nodes=len(ends), resources={"memory": "1g"})
    plan = make_blueprint(job, find_runtime("plain", CatalogSettings()), "job", set()).plan
    nodes = {f"node-{number}": NodeProgress(frame=1, end=end) for number, end in enumerate(ends)}
    return diagnose(plan, WatchState(nodes=nodes))


def test_kind_counts_before_time_because_clocks_differ():
    peer, own, vanished = raised(PEER, at=1), raised("ValueError: own", at=99), NodeEnd(exit_code=137)
    assert cause(peer, own).message == "ValueError: own"
    assert (cause(peer, own, vanished).kind, cause(peer, own, vanished).node) == ("interrupted", 2)
    assert cause(own, raised("KeyError: earlier", at=98)).node == 1


def test_xgboosts_error_for_a_lost_peer_is_not_the_cause():
    peer = "xgboost.core.XGBoostError: [15:54:09]:\n\n- [allreduce.cc:39|15:54:09]: Ring allreduce small failed."
    assert cause(raised(peer, at=1), raised("ValueError: own", at=2)).message == "ValueError: own"


def test_a_whole_node_killed_at_its_limit_is_out_of_memory_not_interrupted():
    failure = cause(raised(PEER, at=1), NodeEnd(exit_code=137, out_of_memory=True))
    assert (failure.kind, failure.message) == ("out_of_memory", "killed at its memory limit of 1Gi")


@pytest.mark.parametrize(
    ("message", "kind", "remedy"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "out_of_memory", "batch size"),
        ("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)", "error", "stall_timeout"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", "error", "resources.shm"),
    ],
)
def test_known_causes_get_their_remedy(message, kind, remedy):
    failure = cause(raised(message, at=1))
    assert failure.kind == kind
    assert remedy in failure.remedy


def next_retry(job, kind, is_transient, spent, without_progress):
    failed = FailedAttempt(kind, is_transient=is_transient, has_progressed=not without_progress)
    return policy_of(job).after(failed, RetryState(spent, without_progress - 1))[0]


@pytest.mark.parametrize(
    ("kind", "resumed_from", "allowed", "budget"),
    [("interrupted", 3, 1, "free"), ("interrupted", 4, 1, None), ("interrupted", 3, 0, None), ("error", 3, 1, None)],
)
def test_an_interruption_spends_nothing_after_a_checkpoint_of_a_later_step(kind, resumed_from, allowed, budget):
    before, after = f"step-{resumed_from}-job-attempt-1", "step-4-job-attempt-2"
    watched = WatchState(started=True, resumed_from=before, checkpoint=after)
    failed = failed_attempt(watched, Ending("failed", Failure(kind=kind, message="")))
    retry, _ = policy_of(Job(interruption_retries=allowed)).after(failed, RetryState({"interruption_retries": allowed}))
    assert (retry and retry.budget) == budget


def test_each_kind_spends_its_own_budget():
    job, spent = Job(retries=1, interruption_retries=5), {"retries": 1, "interruption_retries": 3}
    retry = {
        kind: next_retry(job, kind, False, spent, 9)
        for kind in ("error", "out_of_memory", "stalled", "interrupted", "setup", "timeout")
    }
    assert {kind: found for kind, found in retry.items() if found} == {"interrupted": ("interruption_retries", 7)}
    assert next_retry(job, "setup", True, spent, 9) == ("setup", 1)
    assert next_retry(Job(retries=99), "error", False, {"retries": 50}, 51) == (
        "retries",
        300,
    )
    assert next_retry(Job(retries=99), "error", False, {"retries": 50}, 0) == ("retries", 0)


def test_a_rotated_log_leaves_a_named_gap_and_a_checkpoints_name_is_never_a_path():
    state = WatchState(nodes={"node-0": NodeProgress(frame=2)})
    (gap,) = account.apply(state, 1, "node-0", Framed(10, 0, Saved("../../etc", 1)))
    assert "7 messages are missing" in gap.log.text
    assert state.checkpoint is None


def test_a_reset_download_gets_no_advice_about_ranks_and_comes_before_a_peers_error():
    reset = "ConnectionResetError: [Errno 104] Connection reset by peer"
    assert cause(raised(reset, at=1)).remedy is None
    failure = cause(raised(PEER, at=1), raised(reset, at=2))
    assert (failure.message, failure.remedy) == (reset, None)
    assert "Another rank left early" in cause(raised(PEER, at=1), NodeEnd(exit_report=Exit("succeeded"))).remedy


def test_a_killed_ranks_old_lines_are_labelled_and_give_it_no_cause():
    old = ["warning: No module named 'apex'", "CUDA out of memory, so trying a smaller batch"]
    failure = cause(NodeEnd(exit_report=Exit("failed", faults=[Fault(0, 1, -9, last_lines=old)])))
    assert (failure.kind, failure.remedy) == ("error", None)
    assert failure.describe().splitlines()[1:] == ["Its last lines were:", *old]


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ((0, 0), None),
        ((121, 3), ("error", 1)),
        ((122, 137), ("interrupted", 1)),
        ((124, 124), ("timeout", None)),
        ((123, 123), ("stalled", None)),
        ((0, 143), ("interrupted", 1)),
        ((121, 119), ("setup", 1)),
        ((0, None), ("interrupted", 1)),
    ],
)
def test_exit_codes_tell_the_cause_when_no_output_can_be_read(codes, expected):
    ends = (NodeEnd(exit_code=code, unread=True) for code in codes)
    failure = cause(*ends)
    assert (failure and (failure.kind, failure.node)) == expected
