"""The command that starts `node.visitor` or `node.courier` in a node."""

from pathlib import Path

from prefect_trainer.node import courier, visitor


def python_in_node(python: str | None) -> list[str]:
    """With no `python`, the image's entry point may be what puts one on the PATH. That is not run again."""
    return [python] if python else ["sh", "-c", 'exec "$(command -v python3 || readlink /proc/1/exe)" "$@"', "sh"]


def visitor_argv(arguments: list[str], python: str | None = "python3") -> list[str]:
    program = courier.__file__ if arguments[0] == "again" else visitor.__file__
    return [*python_in_node(python), "-I", "-S", "-c", Path(program).read_text(), *arguments]
