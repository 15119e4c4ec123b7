"""The command that starts `node.visitor` or `node.courier` in a node."""

from pathlib import Path

from prefect_trainer.node import courier, visitor


def visitor_argv(arguments: list[str], python: str | None = "python3") -> list[str]:
    """With no `python`, the image's entry point may be what puts one on the PATH. That is not run again."""
    start = [python] if python else ["sh", "-c", 'exec "$(command -v python3 || readlink /proc/1/exe)" "$@"', "sh"]
    program = courier.__file__ if arguments[0] == "again" else visitor.__file__
    return [*start, "-I", "-S", "-c", Path(program).read_text(), *arguments]
