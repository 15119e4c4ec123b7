"""An optional callback for Lightning's `Trainer`."""

from __future__ import annotations

import math
from typing import Any

from lightning.pytorch import Callback

from prefect_trainer import node

__all__ = ["NodeCallback"]

_FILE = "lightning.ckpt"


class NodeCallback(Callback):  # type: ignore[misc]
    """Reports what the module logs, and saves a complete checkpoint after each epoch, or `every_n_steps`.

    Resume with `trainer.fit(model, ckpt_path=NodeCallback.latest())`.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        if every_n_steps is not None and every_n_steps < 1:
            raise ValueError(f"every_n_steps is {every_n_steps}, but must be 1 or more")
        self._every = every_n_steps
        self._seen = 0
        self._total: int | None = None

    @staticmethod
    def latest() -> str | None:
        """The newest complete checkpoint."""
        folder = node.latest_checkpoint()
        return str(folder / _FILE) if folder else None

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        self._seen = trainer.global_step
        # Worked out once, and on every rank: it may load the data, which is a collective.
        total = trainer.estimated_stepping_batches
        self._total = int(total) if 0 < total < math.inf else None

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step == self._seen:  # gradients are still being accumulated
            return
        before, self._seen = self._seen, trainer.global_step

        def passed(every: int | None) -> bool:
            return bool(every and self._seen // every > before // every)

        if passed(trainer.log_every_n_steps):
            self._report(trainer)
        if passed(self._every):
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        self._report(trainer)
        if not self._every:
            self._save(trainer)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        self._report(trainer)

    def _report(self, trainer: Any) -> None:
        logged = trainer.callback_metrics  # on every rank: reading may reduce across them
        if trainer.is_global_zero:
            metrics = {name: value for name, value in logged.items() if name not in ("step", "total")}
            node.report(step=trainer.global_step, total=self._total, **metrics)

    def _save(self, trainer: Any) -> None:
        with node.checkpoint(trainer.global_step) as folder:
            trainer.save_checkpoint(folder / _FILE)
