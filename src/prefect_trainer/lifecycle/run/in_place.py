"""Starting the next attempt on the nodes of the last, which wait for that a while. See `_remote.agent.restart`."""

from __future__ import annotations

import io
import json
import os
import re
import time
from dataclasses import replace

from prefect_trainer._remote.agent.restart import ACCEPTED, RESTART_TIMEOUT
from prefect_trainer.engines.base import Variables
from prefect_trainer.lifecycle.run.attempts import open_attempt
from prefect_trainer.lifecycle.session import Session, new_launch
from prefect_trainer.local.console import Console
from prefect_trainer.local.debug import log_ignored
from prefect_trainer.local.waiting import in_background, in_parallel
from prefect_trainer.spec.errors import EngineError
from prefect_trainer.state.progress import NodeProgress
from prefect_trainer.state.records import Record, now
from prefect_trainer.supervision import bad_hosts

MOST_WITHOUT_PROGRESS = 2  # then new nodes are tried
_CHANGES = ("attempt", "token", "time_left", "passed_over", "may_resume", "secrets", "copied", "lingers")


def is_worth_trying(record: Record) -> bool:
    if not record.handle or not all(_addresses(record).values()):
        return False
    avoided = bad_hosts.avoided(record.hosts, time.time())
    is_soon = (record.retry_at or 0) - time.time() < RESTART_TIMEOUT / 2
    return (
        is_soon
        and record.in_vain < MOST_WITHOUT_PROGRESS
        and not any(node.host in avoided for node in record.attempts[-1].nodes)
    )


def restart(session: Session, variables: Variables) -> bool:
    """False if a node did not take its order. The record is then as it was, and the nodes must be removed."""
    record, engine, handle = session.record, session.engine, session.record.handle
    assert handle
    before = {name: getattr(record, name) for name in ("status", "handle", "retry_at", "watch")}
    last, deadline, addresses = record.attempts[-1], record.watch.deadline, _addresses(record)
    launch = new_launch(record, engine, last.number + 1, variables)
    launch = replace(launch, time_left=deadline - time.time() if deadline else None)
    launch.workspace.require_bundle()
    orders: dict[str, bytes] = {}
    for group in record.plan.groups:
        spec = launch.node_spec(group, 0)
        env = {name: variables.copied[name] for name in spec.copied} | variables.secrets
        order = {"spec": {name: getattr(spec, name) for name in _CHANGES}, "env": env}
        orders |= dict.fromkeys(group.node_names(), json.dumps(order).encode() + b"\n")

    def send(node: str) -> bool:
        reader, writer = os.pipe()  # and no file, since it holds secrets
        in_background(lambda: _write_and_close(writer, orders[node]))
        try:
            engine.visit(
                handle, node, ["again", addresses[node]], Console(reader, answer := io.BytesIO(), io.BytesIO())
            )
        except (EngineError, OSError):
            log_ignored()
            return False
        finally:
            os.close(reader)
        return answer.getvalue().strip() == ACCEPTED.encode()

    if [state.phase for state in engine.poll(handle).values()] != ["running"] * len(orders):
        return False
    open_attempt(record, now(), {node.name: node.gpus for node in last.nodes if node.gpus})
    record.save()
    if not all(in_parallel(send, orders)):
        record.attempts.pop()
        for name, value in before.items():
            setattr(record, name, value)
        return False
    for node, earlier in zip(record.attempts[-1].nodes, last.nodes, strict=True):
        read = before["watch"].nodes[node.name]  # its output goes on where it was
        node.host, record.watch.nodes[node.name] = earlier.host, NodeProgress(frame=read.frame, time=read.time)
    record.handle, record.watch.watched_at = handle, time.time()
    session.commit()
    return True


def _addresses(record: Record) -> dict[str, str]:
    """Where each node waits. One that does not, or that tells us nonsense, has none."""
    reports = {name: node.end and node.end.exit_report for name, node in record.watch.nodes.items()}
    told = {name: report.waits_at if report else "" for name, report in reports.items()}
    return {name: address if re.fullmatch(r"[a-z0-9-]{1,100}", address) else "" for name, address in told.items()}


def _write_and_close(descriptor: int, data: bytes) -> None:
    """It is closed whatever happens, or its reader would wait for ever."""
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)
