"""The `prefect-trainer` command."""

from __future__ import annotations

import argparse
import sys


def main() -> None:
    parser = argparse.ArgumentParser(prog="prefect-trainer")
    parser.add_argument("command", choices=["run"])
    parser.add_argument("job")
    parser.add_argument("--backend")
    arguments = parser.parse_args()
    from prefect_trainer import InvalidJob, Job, JobFailed, train

    try:
        train(Job.from_file(arguments.job), arguments.backend)
    except (InvalidJob, JobFailed) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidJob) else 1)
