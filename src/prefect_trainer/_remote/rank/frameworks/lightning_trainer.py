"""The `instrument` wrapper for Lightning's `Trainer`, from either of its two packages."""

from __future__ import annotations

import functools
import inspect
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from prefect_trainer import node
from prefect_trainer._remote.rank.frameworks import stages
from prefect_trainer._remote.rank.frameworks.lightning_position import Position, end_restart
from prefect_trainer._remote.rank.frameworks.tensorboard_scalars import trainers_at_work
from prefect_trainer.node.lightning_reports import FILE, Reporting


def instrument(package: Any) -> None:
    real = package.Trainer.fit
    # Lightning calls a `Checkpoint` last, when the others have brought their state up to date.
    callback_type = type("Instrument", (_Saving, package.callbacks.Checkpoint), {})

    @functools.wraps(real)
    def fit(self: Any, model: Any, *arguments: Any, **options: Any) -> Any:
        is_tuning = ".tuner." in sys._getframe(1).f_globals.get("__name__", "")
        if is_tuning or any(isinstance(each, Reporting) for each in self.callbacks):
            return real(self, model, *arguments, **options)
        call = inspect.signature(real).bind(self, model, *arguments, **options)
        stage = _stage(self, model)
        resumes = bool(stage and not call.arguments.get("ckpt_path"))
        if stage and resumes:
            stage.warn_if_it_starts_over()
        if stage and resumes and stage.checkpoint:
            call.arguments["ckpt_path"] = str(stage.checkpoint / FILE)
            if "weights_only" in call.signature.parameters:  # the script's own hyperparameters may be any objects
                call.arguments["weights_only"] = False
        callback = callback_type(stage, resumes)
        self.callbacks.append(callback)
        trainers_at_work.append(self)
        try:
            return real(*call.args, **call.kwargs)
        finally:
            trainers_at_work.pop()
            vars(self.fit_loop).pop("on_advance_end", None)
            self.callbacks[:] = [each for each in self.callbacks if each is not callback]

    package.Trainer.fit = fit


def _stage(trainer: Any, model: Any) -> stages.Stage | None:
    if not stages.can_save(trainer.world_size):
        return None
    rates = sorted((name, value) for name, value in dict(model.hparams).items() if isinstance(value, float))
    key = stages.key_of(model, trainer.default_root_dir, rates)
    return stages.Stage(key, goal=(trainer.max_steps, trainer.max_epochs))


class _Saving(Reporting):
    """Saves after each epoch, after the script has saved in the middle of one, and on a stop."""

    def __init__(self, stage: stages.Stage | None, resumes: bool) -> None:
        super().__init__()
        self._stage, self._resumed = stage, stage.checkpoint if stage and resumes else None
        self._position = Position()
        self._is_due = self._is_stopping = False
        self._scripts_handler = signal.getsignal(signal.SIGTERM)

    def on_fit_start(self, trainer: Any, *_: Any) -> None:
        resumed = self._resumed.name if self._resumed else ""  # with a store, each node has it in a folder of its own
        if self._stage and stages.of_rank_zero(resumed, trainer.strategy.root_device) != resumed:
            raise RuntimeError("instrument: the ranks' models differ, so they would resume from different checkpoints")
        if self._resumed and self._stage and self._stage.had_ended:
            trainer.should_stop = True  # it had stopped early

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        super().on_train_start(trainer)
        if self._stage and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._scripts_handler)  # Lightning's would leave before we have saved
            node.should_stop()
        if self._resumed:
            self._position.resume(trainer, self._resumed)
        trainer.fit_loop.on_advance_end = functools.partial(self._end_epoch, trainer, trainer.fit_loop.on_advance_end)

    def on_train_epoch_start(self, *_: Any) -> None:
        self._position.begin_epoch()

    def on_save_checkpoint(self, *_: Any) -> None:
        self._is_due = True

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any = None, *_: Any) -> None:
        loss: Any = outputs.get("loss") if isinstance(outputs, dict) else outputs
        self._unlogged = {"loss": loss.detach()} if hasattr(loss, "detach") else {}
        if trainer.accumulate_grad_batches > 1 and self._unlogged:  # Lightning has divided it
            self._unlogged["loss"] = self._unlogged["loss"] * trainer.accumulate_grad_batches
        super().on_train_batch_end(trainer, module)

    def _after_step(self, trainer: Any, before: int) -> None:
        if not self._stage:
            return
        # Ranks hear of a stop at different steps, but must save at the same one.
        self._is_stopping = trainer.strategy.reduce_boolean_decision(node.should_stop(), all=False)
        if (self._is_due or self._is_stopping) and not trainer.is_last_batch:
            self._save(trainer, is_epochs_end=False)

    def _end_epoch(self, trainer: Any, lightnings_own: Callable[[], None]) -> None:
        """Run Lightning's own end of an epoch, and then save.

        `on_train_epoch_end` is too early: the epoch is not counted yet, and plateau schedulers step later.
        """
        if self._resumed:  # and not from a checkpoint that the script has chosen
            end_restart(trainer)
        lightnings_own()
        self._save(trainer, is_epochs_end=True)

    def _save(self, trainer: Any, is_epochs_end: bool) -> None:
        if not self._stage:
            return
        with self._stage.saving(trainer.global_step, has_ended=is_epochs_end and trainer.should_stop) as folder:
            self._position.save(trainer, folder, is_epochs_end)
            trainer.save_checkpoint(folder / FILE)
        self._is_due = False
        if self._is_stopping:
            trainer.strategy.barrier()
            sys.exit(0)  # what follows `fit()` would take a half-trained model for a finished one
