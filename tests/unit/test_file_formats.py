import json
import zipfile

import pytest

from prefect_trainer._remote.common.file_formats import is_complete


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights", "0" * 100)


def write_safetensors(path):
    header = json.dumps({"__metadata__": {}, "w": {"dtype": "U8", "shape": [40], "data_offsets": [0, 40]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(40))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.pt", write_zip),
        ("a.safetensors", write_safetensors),
        ("a.json", lambda path: path.write_text('{"steps": [1, 2]}')),
    ],
)
def test_no_part_of_a_file_is_taken_for_the_whole(tmp_path, name, write):
    write(path := tmp_path / name)
    content = path.read_bytes()
    assert is_complete(path) is True
    for length in range(len(content)):
        path.write_bytes(content[:length])
        assert not is_complete(path), length
