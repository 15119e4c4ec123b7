"""From how each node ended to the one cause. By kind first and by time second, because clocks differ."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator

from prefect_trainer.node.protocol import Fault, follows_a_peer
from prefect_trainer.planning.plan import Group, Plan
from prefect_trainer.spec.result import Failure
from prefect_trainer.supervision.state import NodeEnd, NodeProgress, WatchState

_CUDA_MEMORY = re.compile(r"(CUDA|HIP)( error:)? out of memory|torch\.OutOfMemoryError|RESOURCE_EXHAUSTED: Out of mem")
_REMEDIES = (
    (_CUDA_MEMORY.pattern, "The GPU's memory ran out: lower the batch size, or use mixed precision or more GPUs."),
    (r"shared memory|/dev/shm|Bus error|SIGBUS|</torch_\w+>", "Shared memory may have run out: raise resources.shm."),
    (r"No space left on device|Disk quota exceeded", "The disk is full: free space, or lower keep_checkpoints."),
    (r"No module named", "Add the module to `packages`, or use an image that has it."),
    (
        r"Watchdog caught collective operation timeout|(gloo|NCCL).*[Tt]imed? ?out|Timed out waiting \d+ms",
        "A collective timed out, so some rank was late or skipped it: set stall_timeout to see each rank's stack.",
    ),
    (r"terminate called without an active exception", "Call torch.distributed.destroy_process_group() before exiting."),
)
_FROM_OUTSIDE = (128 + signal.SIGKILL, 128 + signal.SIGTERM, 255, 0, None)
# Lower is more likely to be the cause.
_SETUP, _MEMORY, _VANISHED, _OWN, _LIMIT, _LOST_PEER, _UNEXPLAINED = range(7)

_Suspect = tuple[int, float, Failure]


def diagnose(plan: Plan, state: WatchState) -> Failure | None:
    """None if the attempt succeeded."""
    nodes = [(group, state.nodes[name]) for group in plan.groups for name in group.node_names()]
    if all(node.end and node.end.outcome == "succeeded" for group, node in nodes if not group.service):
        return None
    suspects = [
        suspect for number, (group, node) in enumerate(nodes) for suspect in _suspects(plan, state, group, number, node)
    ]
    if state.verdict:
        suspects.append((_LIMIT, 0, _limit(plan, state, state.verdict)))
    fallback = (_UNEXPLAINED + 1, 0, Failure(kind="interrupted", message="the nodes were stopped from outside"))
    # Past its deadline a job has timed out, whatever became of it during its grace period.
    timed_out = [suspect for suspect in suspects if suspect[2].kind == "timeout"]
    return min(timed_out or suspects, key=lambda suspect: suspect[:2], default=fallback)[2]


def _suspects(plan: Plan, state: WatchState, group: Group, number: int, node: NodeProgress) -> Iterator[_Suspect]:
    end = node.end or NodeEnd()
    if not end.said:
        if not node.killed:
            yield _without_last_words(group, number, node, end)
        return
    said, outcome = end.said, end.outcome
    for fault in said["faults"]:
        yield _from_fault(group, number, fault)
    if outcome == "setup":
        yield _SETUP, said["time"], Failure(kind="setup", node=number, message=said["message"])
    elif outcome in ("timeout", "stalled"):
        yield _LIMIT, 0, _limit(plan, state, outcome)
    elif outcome == "stopped" and said["signalled"] and not node.killed:  # Kubernetes kills with a SIGTERM first
        yield _VANISHED, said["time"], Failure(kind="interrupted", node=number, message="it was stopped from outside")
    elif outcome == "lost":
        yield _UNEXPLAINED, said["time"], Failure(kind="interrupted", node=number, message=said["message"])


def _without_last_words(group: Group, number: int, node: NodeProgress, end: NodeEnd) -> _Suspect:
    failure = Failure(kind="interrupted", node=number, message="", exit_code=end.exit_code, last_lines=node.last_strays)
    if end.out_of_memory:
        return _MEMORY, 0, _out_of_memory(failure, group)
    if end.never_started or (not node.frame and end.exit_code not in _FROM_OUTSIDE):
        cause = end.reason or f"exit code {end.exit_code}; it needs Python 3.9 or newer"
        return _SETUP, 0, failure.model_copy(update={"kind": "setup", "message": f"it could not start: {cause}"})
    failure.message = f"it vanished: {end.reason or f'it was killed (exit code {end.exit_code})'}"
    if end.exit_code == 1 and not end.reason:
        failure.kind, failure.message = "error", "its supervisor failed"
    return _VANISHED, node.time or 0, failure


def _from_fault(group: Group, number: int, fault: Fault) -> _Suspect:
    status = fault["status"]
    name = _signal_name(-status) if status < 0 else None
    who = "" if fault["rank"] is not None else "the launcher "
    ending = f"{who}was killed by {name}" if name else f"{who}exited with code {status}"
    failure = Failure(
        kind="error",
        node=number,
        rank=fault["rank"],
        exit_code=status if status >= 0 else 128 - status,
        signal=name,
        message=fault["message"]
        if fault["message"] and status == 1
        else ": ".join(filter(None, (ending, fault["message"]))),
        traceback=fault["traceback"] or None,
        last_lines=fault["last_lines"],
    )
    failure.message = failure.message[:4000]
    if fault["out_of_memory"]:
        return _MEMORY, fault["time"], _out_of_memory(failure, group)
    if fault["rank"] is None and name in ("SIGKILL", "SIGTERM"):
        return _VANISHED, fault["time"], failure.model_copy(update={"kind": "interrupted"})
    # What it printed earlier says nothing about an exception that it raised later.
    evidence = f"{failure.message}\n{fault['traceback'] or chr(10).join(fault['last_lines'])}"
    failure.remedy = next((remedy for pattern, remedy in _REMEDIES if re.search(pattern, evidence)), None)
    if _CUDA_MEMORY.search(evidence):
        failure.kind = "out_of_memory"
    if follows_a_peer(fault):
        failure.remedy = "Another rank left early: every rank must make the same collective calls."
        return _LOST_PEER, fault["time"], failure
    return _OWN, fault["time"], failure


def _out_of_memory(failure: Failure, group: Group) -> Failure:
    limit = group.resources.memory
    return failure.model_copy(
        update={
            "kind": "out_of_memory",
            "message": f"killed at its memory limit of {limit}" if limit else "killed because memory ran out",
            "remedy": f"{'Raise resources.memory, or use' if limit else 'Use'} smaller batches or fewer workers.",
        }
    )


def _limit(plan: Plan, state: WatchState, which: str) -> Failure:
    job = plan.job
    if which == "timeout":
        return Failure(kind="timeout", message=f"the job passed its timeout of {job.timeout}")
    if which == "setup":
        reason = f": {state.waiting_for}" if state.waiting_for else ""
        return Failure(
            kind="setup", message=f"the nodes did not start within start_timeout ({job.start_timeout}){reason}"
        )
    ends = {name: node.end.said if node.end else None for name, node in state.nodes.items()}
    stacks = "".join(f"{name}\n{said['stacks']}" if said else f"{name} did not answer\n" for name, said in ends.items())
    return Failure(kind="stalled", message=f"no node gave output or a report for {job.stall_timeout}", traceback=stacks)


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
