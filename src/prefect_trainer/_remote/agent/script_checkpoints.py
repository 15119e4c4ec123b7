"""The checkpoints that a script writes by itself, found by `checkpoint_glob`. Only the head deals with them.

Nothing marks these as complete. So one that may be half-written is moved aside, where the script's own search does not
find it either, and one that the script overwrites is copied, so that there is one to go back to.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from prefect_trainer._remote.common import checkpoints, disks, file_formats, files, machine, workdir
from prefect_trainer._remote.protocol.data import data
from prefect_trainer._remote.protocol.errors import SetupError
from prefect_trainer._remote.protocol.spec import NodeSpec

COPIES = 2
SET_ASIDE = "checkpoints/set-aside"
_OURS = (f"{workdir.OUR_FOLDER}/", f"{SET_ASIDE}/")
_TEMPORARY = re.compile(r"([._-](tmp|temp|part|partial|incomplete|lock)|~)$|^te?mp[._-]")


@data
class Found:
    name: str  # its path from the output folder
    path: Path
    sizes: dict[str, int]  # of its files
    changed: int  # when the last was written, in nanoseconds

    @property
    def id(self) -> str:
        return f"{self.name}#{self.changed}"


@data
class Choice:
    checkpoint: str | None
    is_unproven: bool  # it may be half-written, for all that we can tell
    warnings: list[str]


class ScriptCheckpoints:
    def __init__(self, spec: NodeSpec) -> None:
        self._spec, self._pattern = spec, spec.checkpoint_glob or ""
        self._kept = Path(spec.output, checkpoints.COPIES_FOLDER)
        self._shipped = workdir.shipped(Path(spec.output))
        self._is_code: dict[str, bool] = {}
        self._seen: dict[str, str] = {}  # by name, each one's id at the last look
        self._overwritten: set[str] = set()
        self._settled: str | None = None

    def choose(self) -> Choice:
        """Choose the checkpoint to resume from, and move newer, unusable ones aside.

        Raises `SetupError` if the folder holds another job's checkpoints.
        """
        if self._spec.on_network_disk:
            disks.refresh(self._locate(re.split(r"[*?[]", self._pattern)[0].rpartition("/")[0]))
        present = self._matches()
        if present and not self._spec.may_resume:
            raise SetupError(checkpoints.NEEDS_RESUME.format(output="the folder"))
        ids = {each.id for each in present}
        copies = [each for each in self._copies() if each.id not in ids] if self._spec.may_resume else []
        found = _newest_first([*present, *copies])
        verdicts = [_is_complete(each, found[1:2] if each is found[0] else []) for each in found[:20]]
        usable = [
            n
            for n, complete in enumerate(verdicts)
            if complete is not False and found[n].id not in self._spec.retries.skipped
        ]
        place = next(iter(usable), verdicts.index(True) if True in verdicts else len(verdicts))
        chosen = found[place] if place < len(found) else None
        warnings = [self._set_aside(each, chosen) for each in found[:place] if each.id in ids]
        if chosen and chosen.id not in ids:
            _copy(chosen.path, self._locate(chosen.name))
            chosen = _examine(chosen.name, self._locate(chosen.name))
        self._settled = chosen.id if chosen else None
        return Choice(self._settled, bool(chosen) and True not in verdicts[place : place + 1], warnings)

    def take_as_settled(self) -> None:
        """Record the newest checkpoint as known. It replaces `choose` when the checkpoint has come from a store."""
        self._settled = next((each.id for each in self._matches()), None)

    def look(self, is_last: bool = False) -> str | None:
        """Return the id of the newest checkpoint, if the script has finished it since the last call."""
        found = self._matches()
        before, self._seen = self._seen, {each.name: each.id for each in found}
        self._overwritten |= {name for name, now in self._seen.items() if before.get(name, now) != now}
        if not found or found[0].id == self._settled or (complete := _is_complete(found[0], found[1:2])) is False:
            return None
        newest = found[0]
        is_proven = complete and newest.path.is_file()
        if not (is_last or is_proven) and (
            before.get(newest.name) != newest.id or machine.is_being_written(newest.path)
        ):
            return None
        is_overwritten = newest.name in self._overwritten or not glob.has_magic(self._pattern)
        if is_overwritten and not is_last and not self._spec.store:
            self._keep_copy(newest)
        self._settled = newest.id
        return newest.id

    def drop_copies(self) -> None:
        files.discard(self._kept)

    def _locate(self, name: str) -> Path:
        return checkpoints.path_on_node(self._spec.output, self._spec.work, name)

    def _matches(self) -> list[Found]:
        base, prefix = (self._spec.work, "work/") if self._pattern.startswith("work/") else (self._spec.output, "")
        found = []
        for path in glob.glob(f"{glob.escape(base)}/{self._pattern.removeprefix(prefix)}", recursive=True):
            name = prefix + os.path.relpath(path, base)
            if _TEMPORARY.search(os.path.basename(path)) or f"{name}/".startswith(_OURS):
                continue
            with suppress(OSError):  # the script has removed it meanwhile
                if not os.path.islink(path) and not self._was_shipped(each := _examine(name, Path(path))):
                    found.append(each)
        return _newest_first(found)

    def _was_shipped(self, found: Found) -> bool:
        """Return whether a match was shipped with the code or is an input. Neither is this job's work."""
        if found.id not in self._is_code:
            name = found.name.removeprefix("work/")
            files = {os.path.normpath(f"{name}/{each}"): found.path / each for each in found.sizes}
            as_shipped = (
                each in self._shipped and self._shipped[each] == workdir.digest_of(files[each]) for each in files
            )
            is_input = any(f"{name}/".startswith(f"{each}/") for each in self._spec.inputs)
            is_code = name != found.name and (is_input or (files and all(as_shipped)))
            self._is_code[found.id] = bool(is_code)
        return self._is_code[found.id]

    def _copies(self) -> list[Found]:
        found = []
        for folder in self._kept.glob("[0-9]*"):
            with suppress(OSError):
                found.append(_examine((folder / "name").read_text(), folder / "copy"))
                found[-1].changed = int(folder.name)
        return [each for each in found if checkpoints.is_name(each.id) and Path(each.name).match(self._pattern)]

    def _keep_copy(self, found: Found) -> None:
        partial = self._kept / "partial"
        files.discard(partial)
        try:
            if shutil.disk_usage(self._spec.output).free > 3 * sum(found.sizes.values()):  # the script's own come first
                _copy(found.path, partial / "copy")
                (partial / "name").write_text(found.name)
                files.sync_tree(partial)
                if _examine(found.name, found.path).id == found.id:
                    partial.rename(partial.with_name(str(found.changed)))
        finally:
            files.discard(partial)
        for old in _newest_first(self._copies())[COPIES:]:
            files.discard(old.path.parent)

    def _set_aside(self, found: Found, chosen: Found | None) -> str:
        place = Path(self._spec.output, SET_ASIDE, f"{self._spec.job}-{self._spec.attempt}", found.name)
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(str(found.path), place)
        why = "could not be resumed from" if found.id in self._spec.retries.skipped else "looks half-written"
        instead = "The job starts over."
        if chosen:
            instead = f"{'An earlier copy of it' if chosen.name == found.name else chosen.name} is used instead."
        return f"The checkpoint {found.name} {why}, and is now {place.relative_to(self._spec.output)}. {instead}"


def _examine(name: str, path: Path) -> Found:
    files = [Path(parent, each) for parent, _, names in os.walk(path) for each in names] if path.is_dir() else [path]
    facts = {os.path.relpath(file, path): file.stat() for file in files if file.is_file()}
    changed = max((each.st_mtime_ns for each in facts.values()), default=path.stat().st_mtime_ns)
    return Found(name, path, {file: each.st_size for file, each in facts.items()}, changed)


def _newest_first(found: list[Found]) -> list[Found]:
    """Sort checkpoints newest first. The numbers in their names break ties, as a disk may count only whole seconds."""
    return sorted(found, key=lambda each: (each.changed, [*map(int, re.findall(r"\d+", each.name))]), reverse=True)


def _is_complete(found: Found, before: list[Found]) -> bool | None:
    """Judge whether a checkpoint is complete, by its files' formats and by comparing it with the one before.

    Return None if neither tells.
    """
    verdicts = {file: file_formats.is_complete(found.path / file) for file in found.sizes}
    if not sum(found.sizes.values()) or False in verdicts.values():
        return False
    files, earlier = _kinds(found), _kinds(before[0]) if before else set()
    if files < earlier:
        return False
    if all(verdicts.values()):
        return True if found.path.is_file() or files == earlier else None
    sizes = before[0].sizes if before else {}
    has_shrunk = any(found.sizes[file] < sizes.get(file, 0) * 0.75 - 32 for file in verdicts if not verdicts[file])
    return False if has_shrunk else None


def _kinds(found: Found) -> set[tuple[str, int]]:
    """Return a checkpoint's file names without their digits, each with a count that tells equal names apart."""
    names = sorted(re.sub(r"\d+", "", file) for file in found.sizes)
    return {(name, number - names.index(name)) for number, name in enumerate(names)}


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copy2(source, target)
