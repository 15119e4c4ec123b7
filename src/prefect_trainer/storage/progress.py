"""How far an attempt has been followed. It is saved with the record, so that another watcher can go on from here."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel

from prefect_trainer.node.frames import Exit


class NodeEnd(BaseModel):
    """`exit_report` is the node's last frame. The rest is what the engine says when there is none."""

    exit_report: Exit | None = None
    exit_code: int | None = None
    out_of_memory: bool = False
    never_started: bool = False
    reason: str = ""

    @property
    def outcome(self) -> str:
        return self.exit_report.outcome if self.exit_report else "vanished"


class NodeProgress(BaseModel):
    frame: int = 0  # the number of the last one read
    time: float | None = None  # of that frame, by the node's clock
    unframed_lines: int = 0  # read since that frame
    last_unframed: list[str] = []
    log_size: int = 0
    gpus: list[str] = []
    stopping: bool = False
    leaving: bool = False
    killed: bool = False  # by us
    end: NodeEnd | None = None


class WatchState(BaseModel):
    nodes: dict[str, NodeProgress] = {}
    started: bool = False
    queued: bool = False
    verdict: Literal["timeout", "stalled", "setup"] | None = None  # why the monitor itself ended the attempt
    waiting_for: str = ""
    deadline: float | None = None
    resumed_from: str | None = None
    checkpoint: str | None = None
    metrics: dict[str, Any] = {}
    metrics_size: int = 0

    def for_next_attempt(self, nodes: list[str]) -> WatchState:
        return WatchState(
            nodes={name: NodeProgress() for name in nodes},
            deadline=self.deadline,
            checkpoint=self.checkpoint,
            metrics=self.metrics,
            metrics_size=self.metrics_size,
        )
