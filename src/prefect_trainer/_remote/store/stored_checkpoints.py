"""The head's work on the checkpoints in a store: marking each as complete, and pruning."""

from __future__ import annotations

from collections.abc import Collection

from prefect_trainer._remote.common import checkpoints
from prefect_trainer._remote.store.base import Store
from prefect_trainer._remote.store.manifests import CheckpointListing, Manifest


class StoredCheckpoints:
    def __init__(self, store: Store, found: CheckpointListing, job: str) -> None:
        self._store, self._found, self._tag = store, found, checkpoints.job_tag(job)

    def remove_partial(self) -> None:
        """What this job's earlier attempts left incomplete."""
        torn = self._found.torn
        self._store.remove(file for name in torn if checkpoints.job_of(name) == self._tag for file in torn[name])
        self._store.abort_uploads("checkpoints")

    def commit(self, manifest: Manifest, uploaded: Collection[str]) -> None:
        """Fills in its order and sizes."""
        present = self._store.sizes(manifest.folder)
        if missing := [file for file in uploaded if f"{manifest.folder}/{file}" not in present]:
            raise OSError(f"the store does not list its file {missing[0]}")
        manifest.sizes = {file: present[f"{manifest.folder}/{file}"] for file in uploaded}
        manifest.order = 1 + max((each.order for each in self._found.whole), default=0)
        self._store.write(manifest.mark, manifest.content())
        self._found.whole = [*(each for each in self._found.whole if each.name != manifest.name), manifest]

    def prune(self, keep: int, spare: str | None, passed_over: Collection[str]) -> list[str]:
        """Gives the names of those that were removed."""
        ours = {each.name: each for each in self._found.whole if checkpoints.job_of(each.name) == self._tag}
        names = checkpoints.surplus(list(ours), lambda name: ours[name].needs, keep, spare, passed_over)
        being_read = self._being_read() if names else set()
        names = [name for name in names if name not in being_read]
        for manifest in [ours[name] for name in names]:
            self._store.remove([manifest.mark])
            if manifest.name in self._being_read():  # a reader has come meanwhile, and may have seen the mark
                self._store.write(manifest.mark, manifest.content())
                names.remove(manifest.name)
                continue
            self._found.whole.remove(manifest)
            self._store.remove(f"{manifest.folder}/{file}" for file in manifest.sizes)
        return names

    def _being_read(self) -> set[str]:
        return checkpoints.being_read(self._store.sizes(checkpoints.READERS))
