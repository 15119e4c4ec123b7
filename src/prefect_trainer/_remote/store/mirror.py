"""Keeping the store up to date with a node's own folder, but for its checkpoints."""

from __future__ import annotations

import glob
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from prefect_trainer._remote.common import file_formats, files, workdir
from prefect_trainer._remote.protocol.spec import NodeSpec
from prefect_trainer._remote.store import written
from prefect_trainer._remote.store.base import FILES_AT_ONCE, FileStore


class Mirror:
    def __init__(self, store: FileStore, spec: NodeSpec, node: int) -> None:
        self._store, self._spec, self._node = store, spec, node
        self._root = Path(spec.output)
        self._index: written.Index = {}
        self._seen: dict[str, tuple[int, int]] = {}  # each file's state when it was fetched or uploaded
        self._our_links: list[str] = []
        self.has_left_out = False  # a file whose name the store cannot take

    def restore(self) -> None:
        """Fetch what earlier attempts wrote. What is in the folder then is not uploaded until it changes."""
        indexes = written.read_indexes(self._store)
        self._index = indexes.get(self._node, {}) if self._spec.may_resume else {}
        if self._spec.may_resume and indexes:
            present, view = self._store.sizes(), written.view_of(self._node, indexes)
            self._store.get(
                {key: self._root / name for name, key in view.items() if key in present and self._is_ours(name)}
            )
        found, self._our_links = files.walk(self._root, leave_out=written.is_apart)
        self._seen = {name: _state(facts) for name, facts in found.items()}

    def upload(self, is_last: bool, has_succeeded: bool = False) -> None:
        """Upload the files that have changed, and remove from the store those that are gone.

        Until the job has succeeded, a script's own checkpoints are left out: they are uploaded only as complete
        checkpoints.
        """
        held_back = set() if has_succeeded else self._scripts_checkpoints()
        found, others = files.walk(self._root, leave_out=lambda name: written.is_apart(name) or name in held_back)
        changed = [name for name, facts in found.items() if self._seen.get(name) != _state(facts)]
        gone = [name for name in self._index if not os.path.lexists(self._root / name)]

        def upload_one(name: str) -> None:
            path = self._root / name
            try:
                if is_last or file_formats.is_complete(path) is not False:
                    digest = workdir.digest_of(path.resolve()) if self._spec.has_peers else ""
                    self._store.put({written.key(self._node, name): path})
                    self._index[name], self._seen[name] = digest or "", _state(found[name])
            except OSError:
                if path.exists():
                    raise

        storable = [name for name in changed if name.isprintable()]
        self.has_left_out = storable != changed
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            list(pool.map(upload_one, storable))
        self._store.remove(written.key(self._node, name) for name in gone)
        for name in gone:
            del self._index[name]
        if storable or gone:
            written.write_index(self._store, self._node, self._index)
        if is_last and (left := sorted({*others, *changed} - {*self._our_links, *storable})):
            more = f" and {len(left) - 1} more" if left[1:] else ""
            self._store.warn(f"A store holds only plain files with printable names, so it lacks {left[0]!r}{more}.")

    def _is_ours(self, name: str) -> bool:
        """Return whether a file is one that we mirror, and is neither in an input nor in a mount."""
        return not written.is_apart(name) and (self._root / name).resolve().is_relative_to(self._root.resolve())

    def _scripts_checkpoints(self) -> set[str]:
        if not self._spec.checkpoint_glob:
            return set()
        paths = glob.glob(f"{glob.escape(self._spec.output)}/{self._spec.checkpoint_glob}", recursive=True)
        return {os.path.relpath(path, self._root) for path in paths}


def _state(facts: os.stat_result) -> tuple[int, int]:
    return facts.st_size, facts.st_ctime_ns
