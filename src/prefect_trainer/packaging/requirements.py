"""A job's packages and indexes, as the lines of one pip requirements file."""

from __future__ import annotations

import codecs
import os
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from prefect_trainer.local.debug import ignoring
from prefect_trainer.packaging import projects, snapshot
from prefect_trainer.packaging.snapshot import File
from prefect_trainer.packaging.versions import local_version
from prefect_trainer.spec.errors import InvalidJob, shown
from prefect_trainer.spec.job_paths import LocalItem, local_item

_DISTRIBUTION = re.compile(r"\.(whl|zip|tgz|tar(\.\w+)?|html)$")
_OTHER_FORMATS = {
    r"setup\.(py|cfg)": "Give `./` to install the project itself, or a requirements file.",
    r"(poetry|pdm|Pipfile)\.lock|Pipfile|.*\.(toml|ya?ml|json|py)": "Export one from it.",
}
Code = tuple[Path | None, Collection[str]]  # the folder that is shipped, and the names of its files


@dataclass
class Requirements:
    """The lines of a requirements file, and the local files that they name.

    pip runs in a folder that holds `files`. Their paths hold a digest, so the lines alone say what is installed.
    """

    lines: list[str] = field(default_factory=list)
    files: dict[str, File] = field(default_factory=dict)


def read_requirements(
    packages: list[str], index_urls: list[str], not_code: set[Path], code: Code = (None, ())
) -> Requirements:
    reader = _Reader(not_code, code, bool(index_urls))
    lines = reader.expand(packages, Path.cwd(), ()) + reader.ready
    if not lines:
        return Requirements()
    if index_urls and any(re.match(r"-i\b|--index-url|--no-index", line) for line in lines):
        raise InvalidJob("index_urls: `packages` names an index too, which pip would use instead. Keep one of them.")
    indexes = [
        *(f"--index-url {url}" for url in index_urls[:1]),
        *(f"--extra-index-url {url}" for url in index_urls[1:]),
    ]
    # pip ignores a plain HTTP index unless its host is named like this.
    hosts = [urlsplit(url).netloc.rpartition("@")[2] for url in index_urls if url.startswith("http://")]
    lines = [*indexes, *(f"--trusted-host {host}" for host in dict.fromkeys(hosts)), *lines]
    if lower := re.search(r"\$\{\w*[a-z]\w*\}", "\n".join(lines)):
        raise InvalidJob(f"packages: pip does not expand {lower[0]}. Write the variable's name in capitals.")
    return Requirements(lines, reader.files)


class _Reader:
    def __init__(self, not_code: set[Path], code: Code, has_indexes: bool) -> None:
        self.files: dict[str, File] = {}
        self.ready: list[str] = []  # lines that name what we have made
        self._not_code, self._code, self._has_indexes = not_code, code, has_indexes

    def expand(self, items: list[str], folder: Path, reading: tuple[Path, ...]) -> list[str]:
        lines = []
        for item in filter(None, map(str.strip, items)):
            if local := local_item(item, folder):
                lines += self._local(local, folder, reading)
            elif re.search(r"https?://(?!(?:[^/\s:@]+:)?\$\{\w+\}@|\$\{\w+\}:[^/\s]*@)[^/\s]+@", item):
                raise InvalidJob(
                    "packages: a URL holds a password. Write ${NAME} in its place, and set NAME in `secrets`."
                )
            else:
                lines.append(item)
        return lines

    def _local(self, item: LocalItem, folder: Path, reading: tuple[Path, ...]) -> list[str]:
        """Turn an item that names a local file or folder into requirement lines, shipping its files if they fit.

        pip reads a wheel's path from where it is run, which is usually the folder of the first file.
        """
        given = os.path.expanduser(item.path)
        places = [Path(os.path.abspath(each / given)) for each in (folder, *(p.parent for p in reading), Path.cwd())]
        path = next((each for each in places if each.exists()), places[0])
        if (stated := self._stated_by_project(item, path)) is not None:
            return self.expand(stated, path if path.is_dir() else path.parent, (*reading, path))
        if item.option in ("-r", "-c"):
            if path.resolve() in map(Path.resolve, reading):
                return []
            lines = self.expand(_read(path), path.parent, (*reading, path))
            if item.option == "-r":
                return lines
            # pip reads the paths that a file gives to options from that file's own folder.
            text = "\n".join(re.sub(r"^(-[cf]) \./", r"\1 ../", line) for line in lines)
            return [f"-c {self._ship({'constraints.txt': File(text.encode())})}/constraints.txt"]
        if not path.exists():
            if os.path.isabs(given):  # in the image
                return [item.text()]
            raise InvalidJob(f"packages: {shown(path)} does not exist")
        with ignoring(InvalidJob):  # too large
            files = self._contents(path, is_index=item.option == "-f")
            if snapshot.fits(self.files | files):
                shipped = self._ship(files) + (f"/{path.name}" if path.is_file() else "")
                return [item._replace(path=shipped).text()]
        there = shlex.quote(str(path)) if item.option else str(path)
        return [f"{item._replace(path=there).text()}  # {local_version(path)}"]

    def _stated_by_project(self, item: LocalItem, path: Path) -> list[str] | None:
        named = re.fullmatch(r"(?:\[([\w, .-]*)\])?", item.tail)
        extras = re.findall(r"[\w.-]+", named[1] or "") if named else []
        if item.option == "-r" and path.name == projects.LOCK:
            return projects.locked(path, extras, self._has_indexes)
        if item.option == "-r" and path.name == projects.PROJECT:
            return projects.dependencies(path, extras)
        if (
            item.option
            or not named
            or path != self._code[0]
            or not (wheel := projects.as_editable(path, self._code[1]))
        ):
            return None
        try:
            lines = projects.dependencies(path / projects.PROJECT, extras)
        except InvalidJob:  # pip knows what to do
            return None
        self.ready.append(f"{self._ship({wheel[0]: File(wheel[1])})}/{wheel[0]}")
        return lines

    def _contents(self, path: Path, is_index: bool) -> dict[str, File]:
        """Read the files to ship for a local file, project or folder of wheels.

        Ignore rules do not apply to a folder of wheels: git usually ignores it, but it is wanted all the same.
        """
        if not path.is_file() and not is_index:
            return snapshot.working_tree(path, self._not_code).files
        paths = [path] if path.is_file() else [each for each in path.iterdir() if _DISTRIBUTION.search(each.name)]
        if sum(each.stat().st_size for each in paths) > snapshot.MAX_BYTES:
            raise InvalidJob(f"packages: {path} is too large to ship")
        return {each.name: File.read(each) for each in paths} or {".empty": File(b"")}

    def _ship(self, files: dict[str, File]) -> str:
        folder = snapshot.digest(files)[:16]
        self.files |= {f"{folder}/{name}": file for name, file in files.items()}
        return f"./{folder}"


def _read(path: Path) -> list[str]:
    for pattern, remedy in _OTHER_FORMATS.items():
        if re.fullmatch(pattern, path.name):
            raise InvalidJob(f"packages: {path} is not a requirements file. {remedy}")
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
