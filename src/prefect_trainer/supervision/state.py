"""How far an attempt has been followed. It is saved with the record, so that another watcher can go on from here."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict


class NodeEnd(BaseModel):
    """`said` is the supervisor's last frame, a `protocol.Exit`. The rest is what the engine says when there is none."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    said: dict[str, Any] | None = None
    exit_code: int | None = None
    out_of_memory: bool = False
    never_started: bool = False
    reason: str = ""

    @property
    def outcome(self) -> str:
        return str(self.said["outcome"]) if self.said else "vanished"


class NodeProgress(BaseModel):
    frame: int = 0
    strays: int = 0  # lines since that frame which were not frames
    time: float | None = None
    log_size: int = 0
    last_strays: list[str] = []
    stopping: bool = False
    killed: bool = False  # by us
    end: NodeEnd | None = None


class WatchState(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    nodes: dict[str, NodeProgress] = {}
    started: bool = False
    queued: bool = False
    verdict: str | None = None  # why the monitor itself ended the attempt: timeout, stalled or setup
    waiting_for: str = ""
    deadline: float | None = None
    resumed_from: str | None = None
    checkpoint: str | None = None
    metrics: dict[str, Any] = {}
    metrics_size: int = 0
