"""A job's packages and indexes, as the lines of one pip requirements file."""

from __future__ import annotations

import re
from pathlib import Path

from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.job import requirements_file


def requirement_lines(packages: list[str], index_urls: list[str]) -> list[str]:
    lines = _expand(packages, Path.cwd(), ())
    if not lines:
        return []
    return [f"--{'extra-' * bool(place)}index-url {url}" for place, url in enumerate(index_urls)] + lines


def _expand(items: list[str], folder: Path, reading: tuple[Path, ...]) -> list[str]:
    lines = []
    for item in filter(None, map(str.strip, items)):
        if file := requirements_file(item):
            path = (folder / Path(file).expanduser()).resolve()
            lines += [] if path in reading else _expand(_read(path), path.parent, (*reading, path))
        elif re.match(r"-e\b|--editable|-c\b|--constraint|\.", item):
            raise InvalidJob(f"packages: {item!r} names local files, which pip will not have. Ship them with `code`.")
        elif re.search(r"https?://[^/\s:]+:(?!\$\{)[^/\s]+@", item):
            raise InvalidJob("packages: a URL holds a password. Write ${NAME} in its place, and set NAME in `secrets`.")
        else:
            lines.append(item)
    return lines


def _read(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidJob(f"packages: {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidJob(f"packages: {path} is not UTF-8 text") from None
    return [re.sub(r"(^|\s)#.*", "", line) for line in text.replace("\\\n", " ").splitlines()]
