"""A `command` that begins with mpirun, as Kubeflow's do. We run mpirun ourselves, so its flags must mean the same."""

from __future__ import annotations

import os
import re

from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.job import Role

_PROGRAMS = ("mpirun", "mpiexec", "horovodrun")
_NEEDLESS = {"allow-run-as-root": 0, "oversubscribe": 0, "tag-output": 0, "hostfile": 1, "machinefile": 1}
_AS_OURS = {"bind-to": "none", "map-by": "slot"}


def unwrap(role: Role, ranks: int | None) -> Role:
    """Strip mpirun from a role's command, leaving that of one rank, and turn its flags into variables.

    `ranks` is the job's number of ranks, or None if the GPUs will decide it.
    """
    words, env = list(role.command), dict(role.env)
    if os.path.basename(words[0]) not in _PROGRAMS:
        if any(re.search(r"(^|[\s;&/])(mpirun|mpiexec)\s", word) for word in words):
            raise InvalidJob("command: each rank would start an mpirun of its own. Give the program that ranks run.")
        return role
    del words[0]
    while words and words[0].startswith("-"):
        flag, _, joined = words.pop(0).lstrip("-").partition("=")
        count = _NEEDLESS.get(flag, 2 if flag in ("mca", "gmca") else 1)
        values = [joined] if joined else [words.pop(0) for _ in range(min(count, len(words)))]
        if flag in ("n", "np", "c") and values:
            if ranks and values[0] != str(ranks):
                raise InvalidJob(f"command: mpirun asks for {values[0]} ranks, but the job's nodes hold {ranks}")
        elif flag in ("mca", "gmca") and len(values) == 2:
            env[f"OMPI_MCA_{values[0]}"] = values[1]
        elif flag == "x" and values:  # every node has the job's variables
            env |= dict([values[0].split("=", 1)]) if "=" in values[0] else {}
        elif flag not in _NEEDLESS and values != [_AS_OURS.get(flag)]:
            raise InvalidJob(f"command: mpirun's --{' '.join([flag, *values[:1]])} cannot be honoured. Leave it out.")
    if not words:
        raise InvalidJob("command: mpirun is given no program")
    return role.model_copy(update={"command": words, "env": env})
