"""Log files: overflowing, moving back, and reading from the end."""

import shutil
from pathlib import Path

import pytest

from prefect_trainer._remote.protocol import log_lines as logs
from prefect_trainer.state.append_only import Folders
from prefect_trainer.state.history import LogReader


@pytest.fixture
def folders(tmp_path):
    (tmp_path / "job").mkdir()
    return Folders(tmp_path / "job", tmp_path / "overflow")


def reader(folders, wants=lambda line: True):
    return LogReader(folders, lambda attempt, node: True, wants)


def test_a_file_reads_the_same_forwards_and_backwards_before_and_after_it_overflows(folders, tmp_path):
    file, lines = folders.file("logs/a.log"), [b"one\n", b"\n", b"x" * 200_000 + b"\n", b"four\n", b"five\n"]
    size, _ = file.write_at(0, b"".join(lines[:3]))
    shutil.move(folders.main, tmp_path / "away")
    size, why = file.write_at(size, lines[3] + b"torn")
    assert isinstance(why, FileNotFoundError)
    shutil.move(tmp_path / "away", folders.main)
    file.write_at(file.size_of_complete_lines(), lines[4] + b"torn")
    for _ in range(2):
        assert [line for _, line in file.lines()] == lines
        assert list(file.lines_backwards()) == list(file.lines())[::-1]
        folders.move_back()
    assert (folders.main / "logs/a.log").read_bytes() == b"".join(lines) + b"torn"


@pytest.mark.parametrize("count", [0, 1, 7, 45, 1000])
def test_the_tail_is_the_end_of_the_whole_and_following_goes_on_from_there(folders, count):
    for attempt, node in ((1, "node-0"), (1, "node-1"), (2, "node-0"), (10, "node-1")):
        data = b"".join(logs.format_lines(n // 3, f"{node} rank {n % 2}", "stdout", str(n)) for n in range(40))
        folders.file(logs.log_name(attempt, node)).write_at(0, data)
    whole, tailing = list(reader(folders, lambda line: line.rank).read()), reader(folders, lambda line: line.rank)
    assert tailing.tail(count) == whole[max(len(whole) - count, 0) :]
    assert list(tailing.read()) == []


def test_the_tail_reads_no_more_of_a_large_log_than_of_a_small_one(folders):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    folders.file(logs.log_name(1, "node-0")).write_at(0, logs.format_lines(0, "node-0", "stdout", "x") * 500_000)
    before = bytes_read()
    assert len(reader(folders).tail(10)) == 10
    assert bytes_read() - before < 200_000
