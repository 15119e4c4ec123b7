"""The files that nodes write beside their checkpoints, in a store.

Node 0's go straight to their places, and those of the others wait in our folder until the job ends. Each node keeps an
index of its own, with digests, so a later attempt knows what to fetch and the merge knows what differs.
"""

from __future__ import annotations

import json
from contextlib import suppress

from prefect_trainer._remote.common import checkpoints, files
from prefect_trainer._remote.common.workdir import OUR_FOLDER
from prefect_trainer._remote.store.base import FileStore

INDEXES, WAITING = f"{OUR_FOLDER}/written", f"{OUR_FOLDER}/nodes"
MERGED = -1  # in place of a node: what ended jobs have left
Index = dict[str, str]  # name to digest


def key(node: int, name: str) -> str:
    return f"{WAITING}/{node}/{name}" if node > 0 else name


def is_apart(name: str) -> bool:
    """Return whether a path is left out of these files: a checkpoint, one of our own folders, or `__pycache__`."""
    parent, _, last = name.rpartition("/")
    is_checkpoint = parent == "checkpoints" and bool(checkpoints.NAME.fullmatch(last))
    return is_checkpoint or name in (OUR_FOLDER, checkpoints.COPIES_FOLDER) or last == "__pycache__"


def read_indexes(store: FileStore) -> dict[int, Index]:
    indexes = {}
    for name, content in store.read(store.sizes(INDEXES)).items():
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            stem, entries = name.rpartition("/")[2], json.loads(content)["files"].items()
            indexes[MERGED if stem == "merged" else int(stem)] = {
                file: digest for file, digest in entries if files.is_plain(file)
            }
    return indexes


def write_index(store: FileStore, node: int, index: Index) -> None:
    store.write(*index_file(node, index))


def index_file(node: int, index: Index) -> tuple[str, bytes]:
    return _index_name(node), json.dumps({"format": 1, "files": index}).encode()


def view_of(node: int, indexes: dict[int, Index]) -> dict[str, str]:
    """Return the key of each file that a node starts an attempt with. Its own copy wins, then the lowest node's."""
    weakest_first = sorted(indexes, key=lambda each: (each == node, each != MERGED, -each))
    return {name: key(each, name) for each in weakest_first for name in indexes[each]}


def merge(store: FileStore) -> tuple[Index, list[str]]:
    """Bring every node's files to their places. Return all that jobs have written, and the names that clashed.

    It can be done again from any point at which it was cut short.
    """
    indexes = read_indexes(store)
    earlier, placed = indexes.pop(MERGED, {}), dict(indexes.get(0, {}))
    waiting, sources, clashes = store.sizes(WAITING), {}, []
    for node in sorted(indexes.keys() - {0}):
        for name, digest in indexes[node].items():
            if name not in placed:
                placed[name], sources[name] = digest, key(node, name)
            elif placed[name] != digest:
                clashes.append(name)
                sources[f"nodes/{node}/{name}"] = key(node, name)
    store.copy_from(store, {name: source for name, source in sources.items() if source in waiting})
    if indexes:
        write_index(store, MERGED, earlier | placed)
    for node in sorted(indexes, reverse=True):  # or a higher node's file could later seem to have no rival
        store.remove([_index_name(node)])
    store.remove(waiting)
    return earlier | placed, sorted(set(clashes))


def clash_warnings(clashes: list[str]) -> list[str]:
    if not clashes:
        return []
    names = ", ".join(clashes[:5]) + (f" and {len(clashes) - 5} more" if clashes[5:] else "")
    return [f"Several nodes wrote {names}. The lowest node's is in its place, and the others' are under nodes/."]


def _index_name(node: int) -> str:
    return f"{INDEXES}/{'merged' if node == MERGED else node}"
