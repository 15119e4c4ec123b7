"""Pauses the garbage collector for slow imports. It takes a tenth of torch's import time, and finds next to nothing."""

from __future__ import annotations

import gc

SLOW_IMPORTS = ("torch", "torch._dynamo")  # the first optimizer imports the second


class Pause:
    """A block in which the garbage collector is off. With `freeze`, what exists at its end is never scanned again."""

    def __init__(self, freeze: bool = False) -> None:
        self._freeze = freeze

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._freeze:
            gc.freeze()
        elif self._was_enabled and not gc.get_freeze_count():  # what the script has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # everything ends up in the oldest generation, without having been looked at
        if self._was_enabled:
            gc.enable()
