"""Which checkpoints are whole, from an output's listing. Their `complete.json` comes last, and lists the rest."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import field

from prefect_trainer._remote.common import checkpoints, files
from prefect_trainer._remote.protocol.data import data


@data
class Manifest:
    name: str
    order: int
    sizes: dict[str, int]  # of its files
    needs: list[str] = field(default_factory=list)  # the checkpoints of a script's earlier stages
    own: str = ""  # where the script itself keeps it, from the output folder, if `checkpoint_glob` found it
    is_file: bool = False  # there it is one file, and no folder

    @property
    def folder(self) -> str:
        return f"checkpoints/{self.name}"

    @property
    def mark(self) -> str:
        return f"{self.folder}/{checkpoints.COMPLETE}"

    @property
    def folder_on_disk(self) -> str:
        """Where a script looks for its files."""
        return (posixpath.dirname(self.own) if self.is_file else self.own) if self.own else self.folder

    def content(self) -> bytes:
        fields = {"order": self.order, "files": self.sizes, "own": self.own, "is_file": self.is_file}
        return json.dumps({"format": checkpoints.FORMAT, **fields}).encode()


@data
class CheckpointListing:
    whole: list[Manifest]  # oldest first
    damaged: list[str]
    torn: dict[str, list[str]]  # those with no mark, and their files

    def newest(self, passed_over: Iterable[str] = (), only_of: str | None = None) -> list[Manifest]:
        """The one to resume from, last, after those that it needs. If all are passed over, the newest after all."""
        allowed = [each for each in self.whole if not only_of or checkpoints.is_of(each.name, only_of)]
        if not (usable := [each for each in allowed if each.name not in passed_over] or allowed):
            return []
        return [each for each in self.whole if each.name in usable[-1].needs and each != usable[-1]] + usable[-1:]


def survey(sizes: dict[str, int], read: Callable[[list[str]], dict[str, bytes]]) -> CheckpointListing:
    """`sizes` is a listing that covers `checkpoints`. All of it comes from a job, and so is checked."""
    folders: dict[str, dict[str, int]] = {}
    for path, size in sizes.items():
        top, name, file = [*path.split("/", 2), "", ""][:3]
        if top == "checkpoints" and checkpoints.NAME.fullmatch(name) and files.is_plain(file):
            folders.setdefault(name, {})[file] = size
    marks = (checkpoints.COMPLETE, checkpoints.STAGES)
    texts = read([f"checkpoints/{name}/{mark}" for name in folders for mark in marks if mark in folders[name]])
    found = CheckpointListing([], [], {})
    for name, present in folders.items():
        if (text := texts.get(f"checkpoints/{name}/{checkpoints.COMPLETE}")) is None:
            found.torn[name] = [f"checkpoints/{name}/{file}" for file in present]
        elif manifest := _parse(name, text, present):
            stages = checkpoints.parse_stages(texts.get(f"{manifest.folder}/{checkpoints.STAGES}", b""))
            manifest.needs = [stage["name"] for stage in stages.values()]
            found.whole.append(manifest)
        else:
            found.damaged.append(name)
    found.whole.sort(key=lambda each: (each.order, each.name))
    return found


def _parse(name: str, text: bytes, present: dict[str, int]) -> Manifest | None:
    present = {file: size for file, size in present.items() if file != checkpoints.COMPLETE}
    try:
        fields = json.loads(text)
        order, own = int(fields["order"]), str(fields.get("own", ""))
        sizes = dict(fields.get("files", present))  # one that was committed on a disk has no list
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    if not sizes.items() <= present.items() or not 0 < order < 10**15 or (own and not files.is_plain(own)):
        return None
    return Manifest(name, order, sizes, [], own, bool(fields.get("is_file")))
