"""The one cache, when builders race or die."""

import errno
import fcntl

import pytest

from prefect_trainer._remote.common import cache


def fill(folder):
    (folder / "a").touch()


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != cache.LISTING)


def test_with_no_locks_two_builders_both_get_a_complete_folder(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    def build(folder):
        fill(folder)
        assert names(cache.get(tmp_path / "entry", fill)) == ["a"]
        (folder / "b").touch()

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert names(cache.get(tmp_path / "entry", build)) == ["a", "b"]


def test_a_folder_that_another_has_taken_for_abandoned_is_not_published(tmp_path, monkeypatch):
    def build(folder):
        fill(folder)
        cache.get(tmp_path / "other", fill)
        folder.mkdir()

    monkeypatch.setattr(cache, "ABANDONED_AFTER", -1)
    with pytest.raises(OSError):
        cache.get(tmp_path / "entry", build)
    assert (cache.find(tmp_path / "entry"), list(tmp_path.glob("entry-*"))) == (None, [])
