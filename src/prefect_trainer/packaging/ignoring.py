"""The rules of .gitignore and .prefectignore files."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from prefect_trainer.local.debug import ignoring


class Pattern(NamedTuple):
    regex: re.Pattern[str]
    ignores: bool
    only_folders: bool
    shown: str  # the line and its file, for the user


Patterns = list[Pattern]
Rules = list[tuple[Path, Patterns]]  # each file's folder and patterns, the outermost first


def parse_rules(content: bytes, file: str = ".prefectignore") -> Patterns:
    """Parse an ignore file into patterns that match as git's do.

    Git matches a pattern against one entry at a time. pathspec's also match all that lies inside, so that `!keep/`
    would bring back what `*.bin` ignores there; the entry's end is therefore marked and matched too.
    """
    patterns = []
    for line in content.decode("utf-8-sig", "replace").splitlines():
        line = re.sub(r"(?<!\\) +$", "", line)
        body = re.sub(r"/\*\*$", "/**/*", line.removesuffix("/"))
        if body.removeprefix("!") and not line.startswith("#"):
            with ignoring(ValueError, re.error):  # git skips a pattern that it cannot read
                for pattern in GitIgnoreSpec.from_lines([_marked(body)]).patterns:
                    if regex := getattr(pattern, "regex", None):
                        patterns.append(
                            Pattern(regex, bool(pattern.include), line.endswith("/"), f"`{line}` in {file}")
                        )
    return patterns


def _marked(body: str) -> str:
    return re.sub(r"(^|[/!])\*\*$", r"\1*", body) + "\0"


def ignored(path: Path, is_folder: bool, rules: Rules) -> str | None:
    """Return the rule that ignores a path, if one does. The last pattern that matches decides."""
    for base, patterns in reversed(rules):
        name = str(path)[len(str(base)) :].lstrip("/") + "\0"
        for regex, ignores, only_folders, shown in reversed(patterns):
            if (is_folder or not only_folders) and regex.search(name):
                return shown if ignores else None
    return None
