"""The `prefect-trainer` command. Only the parser is imported before the arguments are read, so `--help` is quick."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from prefect_trainer.cli.parser import parse
from prefect_trainer.spec.errors import InvalidJob, JobNotFound, TrainerError

FAILED, BAD_INPUT, CANCELLED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> None:
    sys.exit(execute(argv))


def execute(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's text may not fit the locale
    if arguments.verbose:
        from prefect_trainer.cli.output import show_debug_log

        show_debug_log()
    try:
        module, _, name = arguments.handler.partition(":")
        status: int | None = getattr(import_module(f"{__name__}.{module}"), name)(arguments)
        sys.stdout.flush()
    except TrainerError as error:
        print(error, file=sys.stderr)
        return BAD_INPUT if isinstance(error, InvalidJob | JobNotFound) else FAILED
    except KeyboardInterrupt:
        return CANCELLED
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        print(error, file=sys.stderr)
        return FAILED
    except Exception as error:
        httpx = sys.modules.get("httpx")  # imported only if Prefect was asked for something
        if not (httpx and isinstance(error, httpx.HTTPError)):
            raise
        print(f"Prefect's API failed: {error}. See `prefect-trainer doctor`.", file=sys.stderr)
        return FAILED
    return status or 0
