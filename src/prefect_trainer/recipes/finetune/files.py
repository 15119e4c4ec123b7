"""Which files make up a data set. The client uses it too, so this needs only the standard library."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

_FORMATS = {".parquet": "parquet", ".jsonl": "json", ".csv": "csv", ".json": "json"}


class DataFiles(NamedTuple):
    format: str
    train: list[str]
    held_out: list[str]


def data_files(path: Path) -> DataFiles:
    """Find a data set's files: in a folder, those of one format.

    Those named for validation, or else for testing, are held out.
    """
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    found = {path.name: path} if path.is_file() else {str(file.relative_to(path)): file for file in path.rglob("*")}
    for suffix, kind in _FORMATS.items():
        files = {
            name: str(file)
            for name, file in sorted(found.items())
            if name.lower().removesuffix(".gz").endswith(suffix) and not re.search(r"(^|/)\.|dataset_info", name)
        }
        if not files:
            continue
        validation, test = _named(files, "val|valid|validation|eval|dev"), _named(files, "test")
        train = _named(files, "train") or [file for file in files.values() if file not in validation + test]
        if not train:
            return DataFiles(kind, list(files.values()), [])
        return DataFiles(kind, train, [file for file in validation or test if file not in train])
    raise ValueError(f"found no JSON Lines, CSV or Parquet file at {path}")


def _named(files: dict[str, str], words: str) -> list[str]:
    return [file for name, file in files.items() if re.search(f"(?<![a-z])({words})(?![a-z])", name.lower())]
