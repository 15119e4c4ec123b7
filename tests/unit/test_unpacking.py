"""Archives that no honest engine would send."""

import io
import os
import tarfile

from prefect_trainer.engines.container.staging.unpacking import Unpacker


def unpack(root, *entries):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, kind, link in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, link
            tar.addfile(entry)
    archive.seek(0)
    unpacker = Unpacker(root, {"/out": ""})
    unpacker.unpack(archive, "/out", ("ours",))
    return unpacker.finish()


def test_no_entry_reaches_outside_the_folder_or_into_ours(tmp_path):
    root = tmp_path / "root"
    (root / "ours").mkdir(parents=True)
    for path in (root / "ours/record", tmp_path / "secret"):
        path.write_text("untouched")
    os.link(tmp_path / "secret", root / "shared")
    skipped = unpack(
        root,
        ("./../secret", tarfile.REGTYPE, ""),
        ("./OURS/record", tarfile.REGTYPE, ""),
        ("./up", tarfile.SYMTYPE, ".."),
        ("./up/secret", tarfile.REGTYPE, ""),
        ("./in", tarfile.SYMTYPE, "ours"),
        ("./in/record", tarfile.SYMTYPE, "elsewhere"),
        ("./stolen", tarfile.LNKTYPE, "./../secret"),
        ("./copy", tarfile.LNKTYPE, "./ours/record"),
        ("./shared", tarfile.REGTYPE, ""),
        ("./disk", tarfile.BLKTYPE, ""),
    )
    assert (root / "ours/record").read_text() == (tmp_path / "secret").read_text() == "untouched"
    assert sorted(os.listdir(root)) == ["in", "ours", "shared", "up"]
    assert sorted(reason.partition(":")[0] for reason in skipped) == ["copy", "disk", "in", "stolen", "up"]
