"""`data`: the dataclass decorator for nodes. It makes only `__init__`: the rest would add 20 ms to each start."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dataclasses import dataclass as data
else:
    data = partial(dataclass, eq=False, repr=False)

__all__ = ["data"]
