"""Reading a commit's files without touching the working tree."""

from __future__ import annotations

import io
import os
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from prefect_trainer.spec.errors import InvalidJob

_KINDS = {"040000": "folder", "120000": "link", "160000": "submodule"}
_TOP = Path("/")
_MAX_LINKS = 40


@dataclass(frozen=True)
class Entry:
    kind: str
    id: str = ""
    size: int = 0
    executable: bool = False


def run(folder: Path, *arguments: str, feed: bytes = b"") -> bytes:
    try:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, input=feed, capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise InvalidJob("git_ref: git is not installed") from None
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip()
        raise InvalidJob(f"git_ref: `git {' '.join(arguments)}` failed in {folder}: {cause}") from None


class Tree:
    """All files of a commit, with `/` for the repository's top. `start` is the folder that it was opened in."""

    def __init__(self, folder: Path, commit: str) -> None:
        self._folder = folder
        self.start = _TOP / os.fsdecode(run(folder, "rev-parse", "--show-prefix").removesuffix(b"\n"))
        self.folders: dict[Path, dict[str, Entry]] = defaultdict(dict)
        for line in run(folder, "ls-tree", "--full-tree", "-r", "-t", "-l", "-z", commit).split(b"\0")[:-1]:
            facts, name = os.fsdecode(line).split("\t", 1)
            (mode, _, object_id, size), path = facts.split(), _TOP / name
            entry = Entry(_KINDS.get(mode, "file"), object_id, int(size) if size.isdigit() else 0, mode == "100755")
            self.folders[path.parent][path.name] = entry
        if self.start != _TOP and self.start not in self.folders:
            raise InvalidJob(f"git_ref: the commit {commit[:12]} does not have the folder {folder}")

    def read(self, entries: list[Entry]) -> list[bytes]:
        asked = "".join(f"{entry.id}\n" for entry in entries).encode()
        answer, contents = io.BytesIO(run(self._folder, "cat-file", "--batch", feed=asked)), []
        for entry in entries:
            if answer.readline().endswith(b" missing\n"):
                raise InvalidJob(f"git_ref: the repository lacks the object {entry.id}. Fetch it first.")
            contents.append(answer.read(entry.size + 1)[:-1])
        return contents

    def resolve(self, path: Path) -> tuple[Path, Entry | None]:
        """Follow the links in a path, and return the real path and its entry.

        The entry is None for a link that dangles, loops or leaves the repository.
        """
        here, rest, links = _TOP, list(path.parts[1:]), 0
        while rest:
            name = rest.pop(0)
            entry = self.folders[here].get(name)
            if name == ".." and here != _TOP:
                here = here.parent
            elif entry and entry.kind == "link" and (links := links + 1) <= _MAX_LINKS:
                rest[:0] = Path(os.fsdecode(self.read([entry])[0])).parts  # an absolute one starts with no entry's name
            elif entry and entry.kind != "link":
                here /= name
            else:
                return path, None
        return here, self.folders[here.parent].get(here.name, Entry("folder"))
