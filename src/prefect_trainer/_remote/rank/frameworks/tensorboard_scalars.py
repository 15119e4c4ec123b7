"""The `instrument` wrapper for TensorBoard: the scalars that a script logs there are also reported as metrics."""

from __future__ import annotations

import functools
import sys
import time
from contextlib import suppress
from typing import Any

from prefect_trainer._remote.rank import channel

_REPORTED_ALREADY = ("transformers.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
trainers_at_work: list[object] = []  # their callbacks report what they log


def instrument_writer(writer_type: Any) -> None:
    add_one, add_several = writer_type.add_scalar, writer_type.add_scalars

    @functools.wraps(add_one)
    def add_scalar(self: Any, tag: str, scalar_value: Any, global_step: Any = None, *rest: Any, **options: Any) -> Any:
        _report({tag: scalar_value}, global_step)
        return add_one(self, tag, scalar_value, global_step, *rest, **options)

    @functools.wraps(add_several)
    def add_scalars(
        self: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *rest: Any, **options: Any
    ) -> Any:
        _report({f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}, global_step)
        return add_several(self, main_tag, tag_scalar_dict, global_step, *rest, **options)

    writer_type.add_scalar, writer_type.add_scalars = add_scalar, add_scalars


def instrument_tf(module: Any) -> None:
    real = module.scalar

    @functools.wraps(real)
    def scalar(name: str, data: Any, step: Any = None, *rest: Any, **options: Any) -> Any:
        _report({name: data}, step)
        return real(name, data, step, *rest, **options)

    module.scalar = scalar


def _report(scalars: dict[str, Any], step: Any) -> None:
    if trainers_at_work and sys._getframe(2).f_globals.get("__name__", "").startswith(_REPORTED_ALREADY):
        return
    with suppress(Exception):  # a value with no number yet, as in a graph, is for TensorBoard to judge
        metrics = {str(tag): float(value.item() if hasattr(value, "item") else value) for tag, value in scalars.items()}
        channel.send("report", time=time.time(), step=None if step is None else int(step), total=None, metrics=metrics)
