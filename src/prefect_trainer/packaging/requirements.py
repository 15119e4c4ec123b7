"""A job's packages and indexes, as the lines of one pip requirements file."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from urllib.parse import urlsplit

from prefect_trainer.spec.errors import InvalidJob
from prefect_trainer.spec.job_paths import requirements_file


def requirement_lines(packages: list[str], index_urls: list[str]) -> list[str]:
    lines = _expand(packages, Path.cwd(), ())
    if not lines:
        return []
    if index_urls and any(re.match(r"-i\b|--index-url|--no-index", line) for line in lines):
        raise InvalidJob("index_urls: `packages` names an index too, which pip would use instead. Keep one of them.")
    indexes = [
        *(f"--index-url {url}" for url in index_urls[:1]),
        *(f"--extra-index-url {url}" for url in index_urls[1:]),
    ]
    # pip passes over a plain HTTP index unless its host is named like this.
    hosts = [urlsplit(url).netloc.rpartition("@")[2] for url in index_urls if url.startswith("http://")]
    lines = [*indexes, *(f"--trusted-host {host}" for host in dict.fromkeys(hosts)), *lines]
    if lower := re.search(r"\$\{\w*[a-z]\w*\}", "\n".join(lines)):
        raise InvalidJob(f"packages: pip does not expand {lower[0]}. Write the variable's name in capitals.")
    return lines


def _expand(items: list[str], folder: Path, reading: tuple[Path, ...]) -> list[str]:
    lines = []
    for item in filter(None, map(str.strip, items)):
        if file := requirements_file(item):
            path = (folder / Path(file).expanduser()).resolve()
            lines += [] if path in reading else _expand(_read(path), path.parent, (*reading, path))
        elif re.match(r"-e\b|--editable|-c\b|--constraint|\.", item):
            raise InvalidJob(f"packages: {item!r} names local files, which pip will not have. Ship them with `code`.")
        elif re.search(r"https?://(?!(?:[^/\s:@]+:)?\$\{\w+\}@|\$\{\w+\}:[^/\s]*@)[^/\s]+@", item):
            raise InvalidJob("packages: a URL holds a password. Write ${NAME} in its place, and set NAME in `secrets`.")
        else:
            lines.append(item)
    return lines


def _read(path: Path) -> list[str]:
    try:
        content = path.read_bytes()
        # `pip freeze > requirements.txt` writes UTF-16 in Windows PowerShell.
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise InvalidJob(f"packages: {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidJob(f"packages: {path} is not UTF-8 text") from None
    lines = (re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines())
    return "\n".join(lines).replace("\\\n", "").splitlines()
