"""Checking whether a file was written to its end, where its format can tell."""

from __future__ import annotations

import json
import struct
from pathlib import Path

_TAIL = 66_000  # a zip's last record, with the longest comment
_LARGEST_JSON = 16 << 20


def is_complete(path: Path) -> bool | None:
    """Return whether a file was written to its end, or None if its format does not say."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        file.seek(max(size - _TAIL, 0))
        end = file.read()
        if start.startswith(b"PK"):  # torch.save, NumPy's savez, Keras
            return b"PK\x05\x06" in end[:-18]
        if start.startswith(b"\x89HDF\r\n\x1a\n") and len(start) == 64:
            offset = {0: 40, 1: 44}.get(start[8], 28)
            return bool(struct.unpack_from("<Q", start, offset)[0] <= size)
        if path.suffix == ".safetensors":
            file.seek(8)
            header = file.read(min(int.from_bytes(start[:8], "little"), _LARGEST_JSON))
            return _has_all_tensors(header, size - 8 - len(header))
        if path.suffix == ".json" and size <= _LARGEST_JSON:
            return _is_json(path.read_bytes())
    if not size and path.suffix in (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".npz"):
        return False
    return None


def _has_all_tensors(header: bytes, data_size: int) -> bool:
    try:
        tensors = [each for name, each in json.loads(header).items() if name != "__metadata__"]
        return bool(max((each["data_offsets"][1] for each in tensors), default=0) <= data_size)
    except (ValueError, KeyError, TypeError, AttributeError, IndexError):
        return False


def _is_json(content: bytes) -> bool:
    """Return whether the content is valid JSON, or JSON Lines with a valid last line."""
    for text in (content, content.strip().rpartition(b"\n")[2] if content.startswith(b'{"') else b""):
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            continue
        return True
    return False
