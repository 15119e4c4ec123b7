"""The batch script. It runs attempts as the watcher orders them, or with no watcher by the job's own policy."""

from __future__ import annotations

import math
import os
import queue
import signal
import sys
import time
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path

from prefect_trainer._remote.common import checkpoints
from prefect_trainer._remote.common.retries import FREE, Retry
from prefect_trainer._remote.protocol.data import data
from prefect_trainer._remote.protocol.errors import SetupError
from prefect_trainer._remote.protocol.frames import EXIT_CODES
from prefect_trainer._remote.protocol.spec import KILL_NODE, SPEC, NodeSpec
from prefect_trainer._remote.slurm import commands
from prefect_trainer._remote.slurm.folder import (
    COMMANDS,
    JOURNAL,
    LEFT,
    ORDERED,
    RETRIED,
    SUBMITTED,
    AttemptRequest,
    JobFolder,
)
from prefect_trainer._remote.slurm.workers import Message, Workers

KILLED = 128 + signal.SIGKILL
WAIT_FOR_WATCHER = 10  # beyond a retry's delay
REQUEST_TIMEOUT = 420  # once the watcher has said that one follows
SLACK = 10  # beyond the grace period


@data
class Ending:
    codes: dict[str, int] = field(default_factory=dict)
    checkpoint: str | None = None
    cause: str = ""  # one of Slurm's states, if the allocation ends
    lost: list[str] = field(default_factory=list)  # nodes whose workers are gone


def kind_of(codes: list[int]) -> tuple[str, int | None]:
    """The failure and its exit code, as far as the nodes' own tell. The watcher knows more."""
    for kind in ("timeout", "setup"):
        if EXIT_CODES[kind] in codes:
            return kind, None
    own = [code for code in codes if code not in EXIT_CODES.values()]
    others_saw_it_fail = EXIT_CODES["aborted"] in codes or len(codes) == 1
    if errors := [code for code in own if code != KILLED or others_saw_it_fail]:
        return "error", errors[0]
    return ("interrupted" if own or {EXIT_CODES["lost"], EXIT_CODES["stopped"]} & set(codes) else "error"), None


def has_advanced(before: str | None, after: str | None) -> bool:
    if not after or after == before:
        return False
    return (
        not before or not checkpoints.NAME.fullmatch(after) or checkpoints.step_of(after) > checkpoints.step_of(before)
    )


class Driver:
    def __init__(self, folder: JobFolder, order: AttemptRequest) -> None:
        self._folder, self._order, self._in_vain = folder, order, 0
        self._is_signalled = self._is_stopped = False
        self._commands_read, self._commands_due = len(folder.entries(COMMANDS)), 0.0
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_signalled", True))
        self._workers = Workers(folder, order)
        self._margin = order.grace_period + SLACK
        left = _own_state()[1]
        self._margin = min(self._margin, left / 2)
        self._save_at = time.monotonic() + left - self._margin if left < math.inf else math.inf

    def run(self) -> bool:
        """Whether the job has succeeded."""
        try:
            self._collect("joined", list(self._order.argv))
            while True:
                began, ending = time.monotonic(), self._run_attempt()
                if has_succeeded := not any(ending.codes.values()):
                    self._note("ended")
                if has_succeeded or not self._go_on(ending, time.monotonic() - began):
                    return has_succeeded
        finally:
            self._folder.forget_secrets(self._order.attempt)
            self._workers.dismiss()

    def _run_attempt(self) -> Ending:
        order, nodes, workers, ending = self._order, list(self._order.argv), self._workers, Ending()
        workers.ask(nodes[0], "listen", address=workers.address_of(nodes[0]))
        head = f"{workers.address_of(nodes[0])}:{self._collect('port', nodes[:1])[0]['port']}"
        for node in nodes:
            workers.ask(node, "start", attempt=order.attempt, head=head, address=workers.address_of(node))
        self._collect("started", nodes)
        self._folder.forget_secrets(order.attempt)  # before anyone is told that it runs, and so reads the order
        self._note("started", hosts=workers.hosts)
        kill_at = give_up_at = math.inf
        while len(ending.codes) < len(nodes) and (now := time.monotonic()) < give_up_at:
            with suppress(queue.Empty):
                node, message = workers.news.get(timeout=0.2)
                ending.lost += [node] if "gone" in message else []
                if node not in ending.codes:
                    ending.codes[node], ending.checkpoint = (
                        message.get("code", KILLED),
                        ending.checkpoint or message.get("checkpoint"),
                    )
                    self._note("exited", node=node, code=ending.codes[node])
                    kill_at = min(kill_at, now + order.grace_period + 2 * SLACK if ending.codes[node] else math.inf)
            words = self._read_commands(every=0.5)
            if now >= self._save_at and self._is_time_to_save():
                ending.cause = "TIMEOUT"
            if "stop" in words or (ending.cause and self._save_at < math.inf):
                self._save_at = math.inf
                self._signal(signal.SIGTERM)
            if give_up_at == math.inf and ("kill" in words or "remove" in words or now >= kill_at):
                give_up_at = now + SLACK
                self._signal(KILL_NODE)
            if self._is_signalled:  # Slurm kills us soon, and a dead node will never answer
                give_up_at = min(give_up_at, now + order.grace_period)
                ending.cause = ending.cause or self._note_signal()
        ending.lost += [node for node in nodes if node not in ending.codes]
        ending.codes = {node: ending.codes.get(node, KILLED) for node in nodes}
        return ending

    def _note_signal(self) -> str:
        cause = _own_state()[0] or "CANCELLED"
        self._note("signalled", cause=cause)
        return cause

    def _is_time_to_save(self) -> bool:
        """The limit may have been raised."""
        left = _own_state()[1]
        if left > self._margin + SLACK:
            self._save_at = time.monotonic() + min(left - self._margin, 86400)
        return left <= self._margin + SLACK

    def _go_on(self, ending: Ending, took: float) -> bool:
        """Whether `_order` is now that of another attempt here."""
        order, advanced = self._order, has_advanced(self._order.checkpoint, ending.checkpoint)
        cause = ending.cause or _own_state()[0] or ("TIMEOUT" if time.monotonic() >= self._save_at else "")
        self._in_vain = 0 if advanced else self._in_vain + 1
        kind, code = kind_of(list(ending.codes.values()))
        if kind not in ("timeout", "setup") and cause:
            kind = "interrupted"
        retry = None
        if kind not in ("timeout", "setup") and cause != "CANCELLED" and not self._is_stopped:
            is_free = cause == "TIMEOUT" and advanced
            retry = Retry(FREE, 0) if is_free else order.policy.after(kind, code, order.spent, self._in_vain)
        lost = sorted(self._workers.hosts[node] for node in ending.lost)
        facts = {"cause": cause, "lost": lost, "is_free": bool(retry and retry.budget == FREE)}
        following = retry and _next_request(order, retry, ending.checkpoint, took)
        if cause or lost:  # this allocation is done for
            if following and cause in ("TIMEOUT", "PREEMPTED"):
                self._submit(following)
            self._note("ended", **facts)
            return False
        self._note("ended", **facts, waits=True)
        return self._wait_for_request(following, WAIT_FOR_WATCHER + (retry.delay if retry else 0))

    def _submit(self, following: AttemptRequest) -> None:
        if self._folder.settle(self._order.attempt, SUBMITTED) == SUBMITTED:
            self._folder.write_request(following)
            try:
                commands.submit(*following.submission, following.name, may_exist=False)
            except OSError as error:  # many sites take no jobs from compute nodes. The watcher submits it then.
                print(f"The next allocation could not be asked for: {error}", file=sys.stderr)
                self._folder.forget_secrets(following.attempt)
            else:
                self._note("follows", choice=SUBMITTED, time_left=following.time_left)

    def _wait_for_request(self, own: AttemptRequest | None, timeout: float) -> bool:
        attempt, deadline, is_promised = self._order.attempt, time.monotonic() + timeout, False
        while not self._is_signalled and not {"leave", "remove"} & set(words := self._read_commands(every=0)):
            if "start" in words:
                self._order = self._folder.order(attempt + 1)
                return True
            if time.monotonic() >= deadline:
                choice = (
                    LEFT
                    if is_promised
                    else self._folder.settle(attempt, RETRIED if own and not self._is_stopped else LEFT)
                )
                if choice == RETRIED and own:
                    self._folder.write_request(own)
                    self._note("follows", choice=RETRIED, time_left=own.time_left)
                    self._order = own
                    return True
                if choice != ORDERED:
                    break
                deadline, is_promised = time.monotonic() + REQUEST_TIMEOUT, True
            time.sleep(0.05)
        if self._is_signalled:
            self._note_signal()
        self._note("follows", choice=LEFT)
        return False

    def _collect(self, key: str, nodes: list[str]) -> list[Message]:
        """One such message from each. Others wait their turn."""
        found: dict[str, Message] = {}
        others = []
        while len(found) < len(nodes):
            if self._is_signalled:
                self._note_signal()
                raise SystemExit(1)
            with suppress(queue.Empty):
                node, message = self._workers.news.get(timeout=0.2)
                if key in message:
                    found[node] = message
                elif "gone" in message:
                    raise SetupError(f"the task of {node} ended before its node had started")
                else:
                    others.append((node, message))
        for each in others:
            self._workers.news.put(each)
        return list(found.values())

    def _read_commands(self, every: float) -> list[str]:
        if time.monotonic() < self._commands_due:
            return []
        self._commands_due, words = time.monotonic() + every, []
        with suppress(OSError):
            sent = self._folder.entries(COMMANDS)
            # A kill may have been meant for an attempt that has ended since.
            words = [
                each["word"]
                for each in sent[self._commands_read :]
                if each["word"] != "kill" or each["attempt"] >= self._order.attempt
            ]
            self._commands_read = max(len(sent), self._commands_read)
        self._is_stopped |= bool({"stop", "cancel"} & set(words))
        return words

    def _signal(self, number: int) -> None:
        for node in self._order.argv:
            self._workers.ask(node, "signal", number=number)

    def _note(self, event: str, **fields: object) -> None:
        with suppress(OSError):  # a full disk ends no job
            self._folder.append(JOURNAL, event=event, attempt=self._order.attempt, **fields)


def _own_state() -> tuple[str, float]:
    try:
        return commands.own_state()
    except OSError:
        return "", float(os.environ.get("SLURM_JOB_END_TIME", "inf")) - time.time()


def _next_request(order: AttemptRequest, retry: Retry, checkpoint: str | None, took: float) -> AttemptRequest:
    attempt, token = order.attempt + 1, os.urandom(16).hex()
    time_left = None if order.time_left is None else max(order.time_left - took - retry.delay, 0.001)

    def renewed(env: dict[str, str]) -> dict[str, str]:
        spec = replace(NodeSpec.parse(env[SPEC]), attempt=attempt, token=token, time_left=time_left, may_resume=True)
        return {**env, SPEC: spec.text()}

    return replace(
        order,
        attempt=attempt,
        env={node: renewed(env) for node, env in order.env.items()},
        spent={**order.spent, retry.budget: order.spent.get(retry.budget, 0) + 1},
        checkpoint=checkpoint or order.checkpoint,
        time_left=time_left,
    )


def main(path: str, attempt: str) -> None:
    folder = JobFolder(Path(path))
    folder.append(JOURNAL, event="allocated", attempt=int(attempt))
    try:
        sys.exit(not Driver(folder, folder.order(int(attempt))).run())
    except SetupError as error:
        folder.forget_secrets(int(attempt))
        sys.exit(str(error))
