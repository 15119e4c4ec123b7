"""The `instrument` wrapper for Hugging Face's `Trainer`, and for the trainers built on it."""

from __future__ import annotations

import functools
import json
import os
import shutil
import tempfile
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

from prefect_trainer import node
from prefect_trainer._remote.rank.frameworks import stages
from prefect_trainer._remote.rank.frameworks.tensorboard_scalars import trainers_at_work
from prefect_trainer.node import huggingface

_STATE = "trainer_state.json"  # the Trainer writes it last
_PAST_THE_END = 10**12


def instrument(trainer_type: Any) -> None:
    real = trainer_type.train

    @functools.wraps(real)
    def train(self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **options: Any) -> Any:
        if trial is not None:
            stages.tell("instrument: the trials of hyperparameter_search are not followed. Run each as a job.")
        if trial is not None or any(isinstance(each, huggingface.NodeCallback) for each in _callbacks(self)):
            return real(self, resume_from_checkpoint, trial, *rest, **options)
        callback = _Callback(_stage(self))
        with ExitStack() as stack:
            self.add_callback(callback)
            stack.callback(self.remove_callback, callback)
            trainers_at_work.append(self)
            stack.callback(trainers_at_work.pop)
            return real(self, callback.choose(resume_from_checkpoint, self.args, stack), trial, *rest, **options)

    trainer_type.train = train


def _callbacks(trainer: Any) -> list[Any]:
    return list(trainer.callback_handler.callbacks)


def _stage(trainer: Any) -> stages.Stage | None:
    args = trainer.args
    if args.save_only_model:
        stages.tell("instrument: with save_only_model the optimizer is not saved, so a retry cannot resume.")
    if args.save_only_model or not stages.can_save(args.world_size):
        return None
    key = stages.key_of(trainer.model, args.output_dir, type(trainer).__name__, args.learning_rate)
    return stages.Stage(
        stages.of_rank_zero(key, args.device) if args.world_size > 1 else key,
        goal=(args.max_steps, args.num_train_epochs),
    )


class _Callback(huggingface.NodeCallback):
    """The callback that `instrument` adds.

    It leaves the Trainer's own folders as they are, and links to their files.
    """

    def __init__(self, stage: stages.Stage | None) -> None:
        super().__init__()
        self._stage, self._true_step, self._told_at = stage, 0, 0.0

    def choose(self, given: Any, args: Any, stack: ExitStack) -> Any:
        """Choose what to resume from. The script's own choice stands, unless a kill has left that folder partial."""
        if self._stage is None or (given and not _is_partial(given, Path(args.output_dir))):
            return given
        self._stage.warn_if_it_starts_over()
        folder = self._stage.checkpoint
        if folder and self._stage.had_ended:
            return self._past_the_end(folder, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        return folder and str(folder)

    def _past_the_end(self, folder: Path, view: Path) -> str:
        """Fill `view` with a version of a finished training's checkpoint from which the Trainer takes no step.

        From the last checkpoint itself, it would take one more.
        """
        for path in folder.iterdir():
            if path.name != _STATE:
                (view / path.name).symlink_to(path)
        state = json.loads((folder / _STATE).read_bytes())
        self._true_step = state["global_step"]
        (view / _STATE).write_text(json.dumps({**state, "global_step": _PAST_THE_END}))
        return str(view)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.global_step = self._true_step or state.global_step

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        super().on_log(args, state, control, None if self._true_step else logs)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero and time.monotonic() - self._told_at > 1:  # it logs only every 500 steps
            self._told_at = time.monotonic()
            node.report(step=state.global_step, total=state.max_steps or None)
        if self._stage:
            super().on_step_end(args, state, control)
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Replace the hard links in this step's folder by copies.

        The Trainer may be about to write that folder again, in place, and a checkpoint of ours shares its files.
        """
        if self._stage and (control.should_save or control.should_evaluate):
            if state.is_local_process_zero:
                for path in Path(args.output_dir, f"checkpoint-{state.global_step}").rglob("*"):
                    _unshare(path)
            huggingface.wait_for_all()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stage:
            super().on_save(args, state, control)

    def _saving(self, state: Any, control: Any) -> AbstractContextManager[Path]:
        has_ended = control.should_training_stop or state.global_step >= state.max_steps
        return self._stage.saving(state.global_step, has_ended) if self._stage else nullcontext(Path())

    def _transfer_with(self, args: Any) -> huggingface.Transfer:
        return _link


def _link(source: str, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another disk, or one with no links
        shutil.copy2(source, target)


def _unshare(path: Path) -> None:
    with suppress(FileNotFoundError):  # another node shares the folder, and has been quicker
        if path.is_file() and not path.name.startswith(".") and path.stat().st_nlink > 1:
            copy = path.with_name(f".{path.name}.{os.environ['RANK']}")
            shutil.copy2(path, copy)
            copy.replace(path)


def _is_partial(given: Any, output: Path) -> bool:
    own = [path for path in output.glob("checkpoint-*") if path.name.rpartition("-")[2].isdecimal()]
    if given is True:
        given = max(own, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
    if not given or Path(given).resolve() not in [path.resolve() for path in own]:
        return False
    try:
        json.loads(Path(given, _STATE).read_bytes())
    except (OSError, ValueError):
        return True
    return False
