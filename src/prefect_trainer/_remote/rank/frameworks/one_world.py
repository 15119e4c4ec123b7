"""Makes Lightning and `accelerate launch` train as one group over all of a job's ranks.

Left to their defaults, they would run unrelated copies, which all succeed.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from prefect_trainer._remote.rank import channel


def size_by_the_job(kind: Any, ranks: int, per_node: int) -> None:
    """Patch Lightning's `Trainer` or `Fabric` so that `num_nodes` and `devices` default to the job's."""
    real, nodes = kind.__init__, ranks // per_node

    @functools.wraps(real)
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        devices, strategy = options.get("devices", "auto"), options.get("strategy", "auto")
        is_open = str(devices) in ("auto", "-1")
        is_alone = "single" in f"{strategy} {type(strategy).__name__}".lower() or (_has_group() and not is_open)
        fits = is_open or str(len(devices) if isinstance(devices, list) else devices) == str(per_node)
        if fits and not is_alone and not arguments and options.get("num_nodes", 1) in (1, nodes):
            options.update(num_nodes=nodes, devices=per_node if is_open else devices)
        real(self, *arguments, **options)

    kind.__init__ = __init__


def refuse_lone_fit(trainer_type: Any, ranks: int, per_node: int) -> None:
    real = trainer_type.fit

    @functools.wraps(real)
    def fit(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.world_size == 1 and not _has_group():
            channel.refuse(
                f"Lightning's Trainer is set to one device, so each of the job's {ranks} ranks would train alone. "
                f"Give it num_nodes={ranks // per_node} and devices={per_node}, or leave both out. "
                "For unrelated copies, choose the runtime `plain`."
            )
        return real(self, *arguments, **options)

    trainer_type.fit = fit


def keep_accelerate_on_cpus() -> None:
    """Turn ACCELERATE_USE_CPU on again, since `accelerate launch` turns it off for its script."""
    os.environ["ACCELERATE_USE_CPU"] = "true"


def _has_group() -> bool:
    distributed = sys.modules["torch.distributed"]
    return bool(distributed.is_available() and distributed.is_initialized())
