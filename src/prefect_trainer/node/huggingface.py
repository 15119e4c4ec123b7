"""An optional callback for Hugging Face's `Trainer`, and for the trainers built on it."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from transformers import TrainerCallback

from prefect_trainer import node

__all__ = ["NodeCallback"]


class NodeCallback(TrainerCallback):  # type: ignore[misc]
    """Reports what the Trainer logs, marks each finished checkpoint as complete, and saves when the job is stopped.

    Resume with `trainer.train(resume_from_checkpoint=NodeCallback.latest())`.
    """

    def __init__(self) -> None:
        self._stopping = False

    @staticmethod
    def latest() -> str | None:
        """The newest complete checkpoint. The Trainer's own search takes the newest folder, even a torn one."""
        folder = node.latest_checkpoint()
        return str(folder) if folder else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_hyper_param_search:
            raise ValueError("NodeCallback follows one run, not hyperparameter_search. Run each trial as a job.")

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        if state.is_world_process_zero and logs:
            metrics = {name: value for name, value in logs.items() if name not in ("step", "total")}
            node.report(step=state.global_step, total=state.max_steps or None, **metrics)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        asked = torch.tensor(int(node.should_stop()), device=args.device)
        if _in_a_group():
            distributed.all_reduce(asked)  # ranks hear of a stop at different steps, but must save at the same one
        if asked.item():
            self._stopping = control.should_save = True
            control.should_evaluate = False

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        written = Path(args.output_dir, f"checkpoint-{state.global_step}")
        # The Trainer reads its own folders again for these.
        keep = bool(args.load_best_model_at_end or args.metric_for_best_model or args.push_to_hub)
        with node.checkpoint(state.global_step) as folder:
            _wait_for_all()
            if state.is_world_process_zero:
                _transfer(written, folder, keep, replace=True)
            _wait_for_all()
            # Where output_dir is not shared, the other nodes still hold their own ranks' files.
            if state.is_local_process_zero and not state.is_world_process_zero:
                _transfer(written, folder, keep, replace=False)
            _wait_for_all()
        if self._stopping:
            _wait_for_all()
            sys.exit(0)  # what follows `train()` would take a half-trained model for a finished one


def _transfer(source: Path, target: Path, keep: bool, replace: bool) -> None:
    for parent, _, names in os.walk(source):
        folder = target / Path(parent).relative_to(source)
        folder.mkdir(exist_ok=True)
        for name in names:
            if replace or not (folder / name).exists():
                # No hard link: a later attempt may write to the Trainer's file in place.
                (shutil.copy2 if keep else shutil.move)(os.path.join(parent, name), folder / name)
    if not keep:
        shutil.rmtree(source, ignore_errors=True)


def _in_a_group() -> bool:
    return bool(distributed.is_available() and distributed.is_initialized())


def _wait_for_all() -> None:
    if _in_a_group():
        distributed.barrier()
