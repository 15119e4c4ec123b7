"""Kubernetes' `$(NAME)` in a container's command, arguments and variables."""

from __future__ import annotations

import re
from collections.abc import Mapping

# The variables that Kubeflow gives a node, in our terms.
_KUBEFLOWS = {
    "PET_NNODES": "${TRAINER_NODES}",
    "PET_NODE_RANK": "${TRAINER_NODE_RANK}",
    "PET_NPROC_PER_NODE": "${TRAINER_PROCESSES_PER_NODE}",
    "PET_MASTER_ADDR": "${TRAINER_HEAD_HOST}",
    "PET_MASTER_PORT": "${TRAINER_HEAD_PORT}",
    "JAX_NUM_PROCESSES": "${TRAINER_NODES}",
    "JAX_PROCESS_ID": "${TRAINER_NODE_RANK}",
    "JAX_COORDINATOR_ADDRESS": "${TRAINER_HEAD_HOST}:${TRAINER_HEAD_PORT}",
    "JOB_COMPLETION_INDEX": "${TRAINER_ROLE_RANK}",
}


def substitute(text: str, env: Mapping[str, str]) -> str:
    """An unknown name is left alone, and `$$(NAME)` stands for `$(NAME)` itself."""
    known = {**_KUBEFLOWS, **env}
    return re.sub(r"\$(\$?)\((\w+)\)", lambda match: match[0][1:] if match[1] else known.get(match[2], match[0]), text)


def substitute_env(env: Mapping[str, object], before: Mapping[str, str]) -> dict[str, str]:
    """Each variable sees those that come before it."""
    done: dict[str, str] = {}
    for name, value in env.items():
        done[name] = substitute(str(value), {**before, **done})
    return done
