"""The command that starts `node.visitor` in a node."""

from pathlib import Path

from prefect_trainer.node import visitor


def visitor_argv(arguments: list[str], python: str | None = "python3") -> list[str]:
    """With no `python`, the image's entry point may be what puts one on the PATH. That is not run again."""
    start = [python] if python else ["sh", "-c", 'exec "$(command -v python3 || readlink /proc/1/exe)" "$@"', "sh"]
    return [*start, "-I", "-S", "-c", Path(visitor.__file__).read_text(), *arguments]
