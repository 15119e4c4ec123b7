"""Looking for garbage is a tenth of the time that torch takes to import, and finds next to none."""

from __future__ import annotations

import gc

SLOW_IMPORTS = ("torch", "torch._dynamo")  # the first optimizer imports the second


class Pause:
    """A block in which the collector rests. Afterwards it is set as it was, and all that it could free it still can."""

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if not self._was_enabled:
            return
        if not gc.get_freeze_count():  # what the script has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # everything is now in the oldest generation, without having been looked at
        gc.enable()
