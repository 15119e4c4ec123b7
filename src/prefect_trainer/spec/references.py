"""Kubernetes' `$(NAME)` in a container's command, arguments and variables."""

from __future__ import annotations

import re
from collections.abc import Mapping

from prefect_trainer.spec.errors import InvalidJob

MOST_ADDED = 2 << 20  # about all that Linux gives a program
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


class Substitution:
    """Expands `$(NAME)` for one container.

    Variables that name each other can double in size with every line, so there is a limit.
    """

    def __init__(self, before: Mapping[str, str] | None = None) -> None:
        self._known, self._room = {**_KUBEFLOWS, **(before or {})}, MOST_ADDED

    def of(self, text: str) -> str:
        """Expand the references in text. An unknown name is left alone, and `$$(NAME)` stands for `$(NAME)` itself."""
        return re.sub(r"\$(\$?)\((\w+)\)", self._value, text)

    def define(self, name: str, text: str) -> str:
        """Define a variable for later references, and return its expanded value."""
        self._known[name] = self.of(text)
        return self._known[name]

    def _value(self, match: re.Match[str]) -> str:
        value = match[0][1:] if match[1] else self._known.get(match[2], match[0])
        self._room -= len(value)
        if self._room < 0:
            raise InvalidJob(f"env: {match[0]} makes the variables and arguments grow by over {MOST_ADDED >> 20} MiB")
        return value
