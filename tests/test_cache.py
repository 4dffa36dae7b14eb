"""The one rule for versions, locking, corruption and eviction."""

import hashlib
import os
import threading
import time
from pathlib import Path

import pytest

from builder import cache
from builder.cache import DAY, Cache, FileCache, evict, key_of, scratch
from builder.spec.fields import Table


class Note(Table):
    long_text: str


@pytest.fixture
def notes(tmp_path):
    return Cache("notes", Note, root=lambda: tmp_path)


def unused_for(days, *paths):
    for path in paths:
        os.utime(path, (time.time() - days * DAY,) * 2)


def fill(notes, **days):
    for key, count in days.items():
        notes.put(key, Note(long_text=key))
        unused_for(count, notes.path(key))


def stored(notes):
    """The keys of the entries, least recently used first."""
    paths = {notes.path(key): key for key in ("old", "recent", "new", *"abcdef")}
    return [paths[path] for path in sorted(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime)]


def test_a_value_comes_back_under_its_key_and_version_only(notes):
    notes.put("a/../b", Note(long_text="x"))
    assert notes.get("a/../b") == Note(long_text="x")
    assert notes.get("b") is None
    assert Cache("notes", Note, version=2, root=notes.root).get("a/../b") is None
    assert key_of({"a": 1, "b": 2}) == key_of({"b": 2, "a": 1}) != key_of({"a": 2, "b": 1})


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-2], lambda d: d.replace(b"first", b"worst")])
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(notes, caplog, damage):
    fill(notes, first=0)
    notes.path("first").write_bytes(damage(notes.path("first").read_bytes()))
    assert notes.get("first") is None
    assert "is damaged" in caplog.text
    fill(notes, first=0)
    assert notes.get("first") == Note(long_text="first")


def test_an_entry_of_another_shape_is_a_miss(notes):
    Cache("notes", int, root=notes.root).put("a", 1)
    assert notes.get("a") is None


def test_a_cache_that_cannot_be_written_warns_once(notes, tmp_path, caplog):
    (tmp_path / cache.STORE).touch()
    for key in "ab":
        notes.put(key, Note(long_text=key))
    assert notes.get("a") is None
    assert caplog.text.count("Nothing is cached") == 1


def test_a_second_run_waits_and_finds_the_result(notes):
    found = []

    def second():
        with notes.lock("a", "a"):
            found.append(notes.get("a"))

    with notes.lock("a", "a"), notes.lock("b", "b"):
        (thread := threading.Thread(target=second)).start()
        thread.join(0.2)
        fill(notes, a=0)
    thread.join()
    assert found == [Note(long_text="a")]


def test_a_write_evicts_old_entries_once_a_day(notes):
    fill(notes, old=91, recent=89)
    assert stored(notes) == ["old", "recent"]
    unused_for(2, notes.folder.parent / "evicted")
    fill(notes, new=0)
    assert stored(notes) == ["recent", "new"]


def test_eviction_by_size_spares_what_is_in_use_and_what_is_not_an_entry(notes):
    fill(notes, a=9, b=8, c=7, d=6, e=0.5, f=0)
    (foreign := notes.folder / "mine.txt").touch()
    with notes.lock("a", "a"):
        unused_for(200, foreign, notes.path("a").with_suffix(".lock"))
        evict(notes.folder.parent, max_bytes=3 * notes.path("a").stat().st_size)
        assert stored(notes) == ["a", "d", "e", "f"]
        evict(notes.folder.parent, max_bytes=0)
    assert stored(notes) == ["a", "e", "f"]
    assert foreign.exists()


def test_files_follow_the_same_rule(tmp_path):
    files, sha256 = FileCache("files", root=lambda: tmp_path), hashlib.sha256(b"x").hexdigest()
    with scratch(files.root) as folder:
        (folder / "a.whl").write_bytes(b"x")
        path = files.put(sha256, folder / "a.whl")
    assert files.get(sha256, "a.whl") == path
    path.write_bytes(b"y")
    assert files.get(sha256, "a.whl") is None
    unused_for(2, path.parent)
    evict(files.folder.parent, max_bytes=0)
    assert list(files.folder.iterdir()) == []


def test_scratch_folders_are_apart_and_a_killed_runs_is_removed(tmp_path):
    with scratch(lambda: tmp_path) as first, scratch(lambda: tmp_path) as second:
        assert first.parent != second.parent
        assert first.is_dir()
    assert not first.exists()
    first.mkdir(parents=True)
    with scratch(lambda: tmp_path) as third:
        assert not first.exists()
        assert list(third.iterdir()) == []
