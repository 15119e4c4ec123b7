"""`Checkpoints`: choosing, committing and pruning an output's checkpoints, in any `FileStore`.

One is complete once it holds its manifest, `complete.json`, which is written last and removed first.
"""

from __future__ import annotations

import json
import posixpath
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from prefect_trainer._remote.common import checkpoints, files
from prefect_trainer._remote.protocol.data import data
from prefect_trainer._remote.protocol.errors import SetupError
from prefect_trainer._remote.store.base import FileStore

FOLDER = "checkpoints"


@data
class Manifest:
    name: str
    sequence: int = 0  # its place among the output's checkpoints, from 1. Steps and clocks can go back.
    sizes: dict[str, int] | None = None  # of its files. One that was committed on a disk lists none.
    own: str = ""  # where the script itself keeps it, from the output folder, if `checkpoint_glob` found it
    is_file: bool = False  # there it is one file, and no folder

    @property
    def folder(self) -> str:
        return f"{FOLDER}/{self.name}"

    @property
    def marker(self) -> str:
        return f"{self.folder}/{checkpoints.COMPLETE}"

    @property
    def files(self) -> list[str]:
        return list(self.sizes or ())

    @property
    def folder_on_disk(self) -> str:
        """Where a script looks for its files."""
        return (posixpath.dirname(self.own) if self.is_file else self.own) if self.own else self.folder

    def content(self) -> bytes:
        listed = {} if self.sizes is None else {"files": self.sizes, "own": self.own, "is_file": self.is_file}
        return json.dumps({"format": checkpoints.FORMAT, "order": self.sequence, **listed}).encode()


class Checkpoints:
    """An output's checkpoints, read once when this is made. Only the holder of the lease may commit and prune."""

    def __init__(self, store: FileStore) -> None:
        self._store = store
        found = [Manifest(name) for name in store.children(FOLDER) if checkpoints.NAME.fullmatch(name)]
        texts = store.read(each.marker for each in found)
        self._partial = [each for each in found if each.marker not in texts]
        marked = {each.name: _parse(each.name, texts[each.marker]) for each in found if each.marker in texts}
        self.complete = self._with_all_files([*filter(None, marked.values())])  # oldest first
        self.complete.sort(key=lambda each: (each.sequence, each.name))
        self._damaged = sorted(marked.keys() - {each.name for each in self.complete})  # never used, nor removed

    def newest(self, skipped: Collection[str] = (), only_of: str | None = None) -> Manifest | None:
        """Choose the one to resume from. If all are skipped, it is the newest: only the user may start over."""
        allowed = [each for each in self.complete if not only_of or checkpoints.is_of(each.name, only_of)]
        return next(reversed([each for each in allowed if each.name not in skipped] or allowed), None)

    def warnings(self, chosen: Manifest | None, only_of: str | None) -> list[str]:
        """Return warnings that say why other checkpoints were not chosen."""
        found = [
            f"The checkpoint {name} is damaged, and is not used: its complete.json cannot be read, or lists a file "
            "that it lacks."
            for name in self._damaged
        ]
        if chosen and (newest := self.newest(only_of=only_of)) and chosen is not newest:
            found.append(
                f"Two attempts from the checkpoint {newest.name} failed with no progress, so {chosen.name} is used. "
                "Neither is removed."
            )
        return found

    def to_copy(self, chosen: Manifest | None) -> list[Manifest]:
        """List the checkpoints to copy, with their files: the earlier stages that `chosen` needs, then `chosen`."""
        if not chosen:
            return []
        needed = self._needs(chosen) - {chosen.name}
        return [self._listed(each) for each in (*(each for each in self.complete if each.name in needed), chosen)]

    def refuse_others(self, job: str, output: str) -> None:
        """Raise `SetupError` if another job has checkpoints here."""
        if any(checkpoints.job_of(each.name) != checkpoints.job_tag(job) for each in self.complete):
            raise SetupError(checkpoints.NEEDS_RESUME.format(output=output))

    def commit(self, manifest: Manifest, uploaded: Collection[str] | None = None) -> None:
        """Mark a checkpoint as complete, and as the newest. The files that were `uploaded` are checked and listed."""
        if uploaded is not None:
            present = self._listed(manifest).sizes or {}
            if missing := [file for file in uploaded if file not in present]:
                raise OSError(f"the store does not list its file {missing[0]}")
            manifest.sizes = {file: present[file] for file in uploaded}
        elif checkpoints.MARKERS not in self._store.children(manifest.folder):
            raise OSError("its folder was removed")
        others = [each for each in self.complete if each.name != manifest.name]
        manifest.sequence = 1 + max((each.sequence for each in others), default=0)
        self._store.write(manifest.marker, manifest.content())
        self.complete = [*others, manifest]

    def prune(self, job: str, keep: int, resumed_from: str | None, skipped: Collection[str]) -> list[str]:
        """Remove a job's oldest checkpoints, and return their names. Those `skipped` stay, and do not count."""
        ours = [each for each in self.complete if checkpoints.job_of(each.name) == checkpoints.job_tag(job)]
        usable = [each for each in ours if each.name not in skipped]
        old = [each for each in usable[:-keep] if each.name != resumed_from]
        needed = {name for each in usable[-keep:] for name in self._needs(each)} | self._being_read() if old else ()
        return [each.name for each in old if each.name not in needed and self._remove(each)]

    def remove_partial(self, job: str, attempt: int) -> None:
        """Remove what a job's earlier attempts left incomplete."""
        for each in self._partial:
            if checkpoints.is_earlier(each.name, job, attempt) and self._store.may_remove(each.folder):
                with suppress(OSError):
                    self._store.remove_tree(each.folder)
        self._store.abort_uploads(FOLDER)

    def _remove(self, manifest: Manifest) -> bool:
        if not all(map(self._store.may_remove, (manifest.folder, posixpath.dirname(manifest.marker)))):
            return False
        try:
            self._store.remove([manifest.marker])
        except OSError:  # what cannot be unmarked must stay complete
            return False
        if manifest.name in self._being_read():  # a reader has come meanwhile, and may have seen the marker
            self._store.write(manifest.marker, manifest.content())
            return False
        self.complete.remove(manifest)
        with suppress(OSError):
            self._store.remove_tree(manifest.folder)
        return True

    def _being_read(self) -> set[str]:
        """Name the checkpoints that other jobs have as an input."""
        readers = self._store.sizes(checkpoints.READERS)
        return {path.rpartition("/")[2].partition("@")[0] for path, size in readers.items() if size}

    def _needs(self, manifest: Manifest) -> set[str]:
        name = f"{manifest.folder}/{checkpoints.STAGES}"
        is_absent = manifest.sizes is not None and checkpoints.STAGES not in manifest.sizes
        stages = {} if is_absent else checkpoints.parse_stages(self._store.read([name]).get(name, b""))
        return {stage["name"] for stage in stages.values()}

    def _listed(self, manifest: Manifest) -> Manifest:
        if manifest.sizes:
            return manifest
        found = self._store.listing(manifest.folder)
        if manifest.folder in found.others:
            raise OSError(f"the checkpoint {manifest.name} is behind a link that leads out of the output")
        sizes = {name.removeprefix(f"{manifest.folder}/"): size for name, size in found.sizes.items()}
        return replace(manifest, sizes={file: size for file, size in sizes.items() if file != checkpoints.COMPLETE})

    def _with_all_files(self, manifests: list[Manifest]) -> list[Manifest]:
        if not any(each.sizes for each in manifests) or FOLDER in (found := self._store.listing(FOLDER)).others:
            return manifests
        sizes = found.sizes
        return [
            each
            for each in manifests
            if all(sizes.get(f"{each.folder}/{file}") == size for file, size in (each.sizes or {}).items())
        ]


def _parse(name: str, text: bytes) -> Manifest | None:
    """Parse a manifest. It comes from a job, and so is checked."""
    try:
        fields = json.loads(text)
        sequence, own = fields["order"], str(fields.get("own", ""))
        sizes = dict(fields["files"]) if "files" in fields else None
        is_safe = all(map(files.is_plain, [*(sizes or ()), *filter(None, [own])]))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if not is_safe or not isinstance(sequence, int) or not 0 < sequence < 10**15:
        return None
    return Manifest(name, sequence, sizes, own, bool(fields.get("is_file")))
