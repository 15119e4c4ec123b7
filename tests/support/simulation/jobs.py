"""A job's attempts, with a watcher, an engine, and the faults that a schedule brings."""

from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace

from prefect_trainer import Job
from prefect_trainer._remote.agent.supervisor import Happened
from prefect_trainer._remote.protocol.retries import RetryState
from prefect_trainer._remote.protocol.spec import SPEC, NodeSpec
from prefect_trainer.catalog.lookup import find_runtime
from prefect_trainer.engines import Launch, NodeState
from prefect_trainer.planning.plan import policy_of
from prefect_trainer.planning.planner import make_blueprint
from prefect_trainer.spec.runtime import CatalogSettings
from prefect_trainer.spec.units import seconds
from prefect_trainer.state.progress import WatchState
from prefect_trainer.supervision import account, monitor
from prefect_trainer.supervision.diagnosis import conclude
from prefect_trainer.supervision.retries import failed_attempt
from prefect_trainer.supervision.stream import Cursor
from support.simulation.nodes import Gang
from support.simulation.world import World

TICK = 0.5
WORKSPACE = SimpleNamespace(
    output="/out",
    work="/out/work",
    is_kept=True,
    store=None,
    is_on_network_disk=False,
    is_seen_by_watcher=True,
    has_own_disks=False,
    goes_with_nodes=False,
)


@dataclass(frozen=True)
class Script:
    steps: int = 4
    step_time: float = 1
    polls: bool = False
    ignores_sigterm: bool = False


@dataclass(frozen=True)
class Fault:
    """`kind` names a method of `Simulation`. `at` counts from the attempt's launch; with None it comes before that."""

    kind: str
    node: int = 0
    at: float | None = None
    attempt: int = 1
    lasts: float = 0


@dataclass
class Attempt:
    gang: Gang
    newest: str | None  # the checkpoint that it should resume from
    struck: list[Fault] = field(default_factory=list)  # the faults that found something to harm
    lines: dict[str, list[str]] = field(default_factory=dict)
    ending: object = None
    ended_at: float = 0


@cache
def plan_of(nodes, services, **fields):
    roles = {"node": {"nodes": nodes}} | ({"service": {"nodes": services, "service": True}} if services else {})
    job = Job(command=["true"], runtime="plain", roles=roles, **fields)
    return make_blueprint(job, find_runtime("plain", CatalogSettings()), "job-1", set()).plan


class Simulation:
    def __init__(self, seed=0, nodes=2, services=0, script=None, faults=(), latency=0.05, **fields):
        self.world, self.plan = World(seed, latency), plan_of(nodes, services, **fields)
        self.script, self.faults = script or Script(), faults
        self.attempts, self.spent, self.status, self.delays, self.notices = [], {}, None, [], []
        self.stop_requested = False
        self._names = self.plan.node_names()
        self._state = WatchState(deadline=seconds(self.plan.job.timeout) if self.plan.job.timeout else None)
        self._watcher_back = self._engine_back = 0
        self._saved = self._monitor = None

    def run(self):
        self._launch()
        self.world.run(lambda: self.status, limit=3000)
        return self

    @property
    def failures(self):
        return [attempt.ending.failure for attempt in self.attempts]

    # Faults. Each says whether it harmed the attempt.

    def raise_error(self, node, fault):
        return self._end_rank(node, 1, f"ValueError: from {node.number}")

    def exit_early(self, node, fault):
        return node.rank.step < self.script.steps and self._end_rank(node, 0)

    def kill_rank(self, node, fault):
        return self._end_rank(node, -9)

    def run_out_of_memory(self, node, fault):
        return self._end_rank(node, -9, "", True)

    def hang(self, node, fault):
        node.rank.hangs = node.rank.running
        return node.rank.hangs

    def kill_node(self, node, fault):
        return node.is_alive and not node.die(137)

    def remove_node(self, node, fault):
        if was_alive := self.kill_node(node, fault):
            node.phase = None
        return was_alive

    def preempt(self, node, fault):
        return node.is_alive and not node.step(Happened.SIGTERM)

    def cut_off(self, node, fault):
        return node.is_alive and not node.cut_off()

    def power_off(self, node, fault):
        """The engine goes on saying that it runs, and after a while that it is unreachable."""
        struck = self.cut_off(node, fault)
        if struck:
            node.is_off, node.off_since = True, self.world.now
        return struck

    def reset_peers(self, node, fault):
        """As `power_off`, but its peers' collectives fail instead of hanging."""
        return self.power_off(node, fault) and not node.gang.break_collective()

    def never_start(self, node, fault):
        node.boot = lambda: None
        return True

    def power_off_before_start(self, node, fault):
        node.is_off, node.off_since = True, self.world.now
        return self.never_start(node, fault)

    def stop(self, node, fault):
        self.stop_requested = True
        return True

    def start_late(self, node, fault):
        node.boot = lambda boot=node.boot: self.world.after(fault.lasts, boot)

    def reset_by_proxy(self, node, fault):
        node.resets = 2

    def suspend_watcher(self, node, fault):
        self._watcher_back = max(self._watcher_back, self.world.now + fault.lasts)

    def restart_watcher(self, node, fault):
        self.suspend_watcher(node, fault)
        self._monitor = None

    def lose_engine(self, node, fault):
        self._engine_back = self.world.now + fault.lasts

    def replay_last_round(self, node, fault):
        """A machine comes back with what it had to say. The rest of the old round's words come with it."""
        for envelope in self.attempts[-2].gang.messages if self.attempts[1:] else ():
            node.gang.nodes[0].step_head(envelope)
            node.step(envelope)

    def _end_rank(self, node, *how):
        return node.is_alive and node.rank.running and not node.rank.exit(*how)

    # The watcher and the engine.

    def _launch(self):
        world, number, deadline = self.world, len(self.attempts) + 1, self._state.deadline
        launch = Launch(self.plan, WORKSPACE, number, {}, time_left=deadline and deadline - world.now)
        gang = Gang(world, NodeSpec.parse(launch.node_env(self.plan.groups[0], 0)[SPEC]), self.script)
        self.attempts.append(attempt := Attempt(gang, next(reversed(world.complete), None)))
        self._state, self._monitor = self._state.for_next_attempt(self._names), None
        self._saved = self._state.model_dump()
        for fault in (fault for fault in self.faults if fault.attempt == number):
            self._strike(attempt, fault) if fault.at is None else world.after(fault.at, self._strike, attempt, fault)
        for node in gang.nodes:
            world.after(world.dice.random() * 0.5, node.boot)
        world.after(TICK, self._tick)

    def _strike(self, attempt, fault):
        if not attempt.ending and getattr(self, fault.kind)(attempt.gang.nodes[fault.node], fault):
            attempt.struck.append(fault)

    def _attach(self):
        """From the record as it was last saved."""
        self._state = WatchState(**self._saved)
        self._monitor = monitor.Monitor(self.plan, len(self.attempts), self._state, self.world.now)
        self._cursors = {name: Cursor(progress) for name, progress in self._state.nodes.items()}
        self._offsets = dict.fromkeys(self._names, 0)

    def _tick(self):
        world, attempt = self.world, self.attempts[-1]
        if world.now >= self._watcher_back:
            if self._monitor is None:
                self._attach()
            # The tick comes first: a watcher that wakes has not read its backlog yet.
            self._step(monitor.Tick(self.stop_requested))
            if world.now < self._engine_back:
                self._step(monitor.EngineAway("the engine does not answer"))
            elif any([self._read(name, node) for name, node in zip(self._names, attempt.gang.nodes, strict=True)]):  # noqa: C419
                self._saved = self._state.model_dump() if world.dice.random() < 0.2 else self._saved
            if world.now >= self._engine_back:
                off = (node.place.name for node in attempt.gang.nodes if world.now > node.off_since + 45)
                self._step(monitor.Unreachable(frozenset(off)))
            if self._monitor.phase is monitor.Phase.OVER:
                return self._close(attempt)
        world.after(TICK, self._tick)

    def _read(self, name, node):
        if self._state.nodes[name].end:
            return False
        unread = node.output.getvalue()[self._offsets[name] :] if node.phase and not node.is_off else b""
        self._offsets[name] += len(unread)
        if items := self._cursors[name].feed(unread):
            self._step(monitor.Heard(name, items))
        if node.phase != "running":
            self._step(monitor.Polled(name, node.phase and NodeState(node.phase, node.exit_code)))
        return bool(items)

    def _step(self, event):
        attempt = self.attempts[-1]
        for action in self._monitor.step(event, self.world.now):
            if isinstance(action, monitor.Do) and self.world.now < self._engine_back:
                continue
            if action is monitor.Do.ASK_TO_STOP:
                for node in attempt.gang.nodes:
                    self.world.after(self.world.delay(), node.step, Happened.SIGTERM)
            elif action is monitor.Do.KILL:
                alive = [node for node in attempt.gang.nodes if node.phase in ("starting", "running")]
                for node in (node for node in alive if not node.is_off):
                    node.die(137)
                self._step(monitor.Killed([node.place.name for node in alive]))
            elif isinstance(action, account.Lines):
                progress, lines = self._state.nodes[action.node], attempt.lines.setdefault(action.node, [])
                lines[progress.log_size :] = [action.log.text]
                progress.log_size = len(lines)
            elif isinstance(action, account.frames.Notice):
                self.notices.append(action.text)

    def _close(self, attempt):
        ending = attempt.ending = conclude(self.plan, self._state, self.stop_requested)
        attempt.ended_at = self.world.now
        for node in attempt.gang.nodes:
            node.phase = None
        failure = None if self.stop_requested else ending.failure
        failed = failure and replace(failed_attempt(self._state, ending), has_progressed=False, has_saved=False)
        retry, state = policy_of(self.plan.job).after(failed, RetryState(self.spent, 98)) if failed else (None, None)
        if retry:
            self.spent = state.spent
            self.delays.append(retry.delay)
            self.world.after(retry.delay, self._launch)
        else:
            self.status = ending.status
