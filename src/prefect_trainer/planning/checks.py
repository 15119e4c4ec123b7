"""What is refused once a role has all that it inherits."""

from __future__ import annotations

import os

from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.job import Job, Role

_ACCELERATES_OWN_PLAN = ("--num_machines", "--num-machines", "--config_file", "--config-file")


def check_role(job: Job, role: Role) -> None:
    if job.resume_args and role.function and not role.service:
        raise InvalidJob("resume_args: a function takes no arguments. It finds its checkpoint in TRAINER_CHECKPOINT.")
    _check_accelerate(role)


def _check_accelerate(role: Role) -> None:
    """With several GPUs, `accelerate launch` makes a world of each machine unless it is told of the others."""
    words, gpus = [os.path.basename(word) for word in role.command[:2]], role.resources.gpus
    has_several = gpus == "all" or max(gpus if isinstance(gpus, int) else len(gpus), role.processes_per_node or 1) > 1
    is_told = any(word.startswith(_ACCELERATES_OWN_PLAN) for word in role.command)
    if words == ["accelerate", "launch"] and role.nodes > 1 and has_several and not is_told:
        raise InvalidJob(
            f"command: `accelerate launch` would train {role.nodes} unrelated copies, one on each node. "
            "Give the script as `script`: the runtime takes that launcher's place."
        )
