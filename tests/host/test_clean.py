"""What gpubake removes or overwrites in a cache folder that holds a user's files too. No engine runs."""

import json
import os

import pytest

from builder import owned
from builder.cache import STORE, Cache, FileCache, scratch, store
from builder.engine import ledger
from builder.errors import DiskError
from builder.host import clean
from builder.host.private import PrivateEngine
from tests.helpers.cli import gpubake

KEY = "ab" * 32
THEIRS = [
    "notes.txt",
    "engine/main.c",
    "engine/docker",
    "engine/daemon.json",
    "engine/state.json",
    "engine.lock",
    "programs/docker/Dockerfile",
    "apt/my-amd64/status",
    f"entries/pages-2/{KEY}",
    f"made/{KEY}",
    f".{KEY[:32]}.tmp",
]
TEXT = '{"format": 7}'


def write(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(TEXT)
        os.utime(root / path, (0, 0))  # Old enough to be evicted.
    return dict.fromkeys(paths, TEXT)


def files(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GPUBAKE_ENGINE", "private")
    monkeypatch.delenv("GPUBAKE_INDEX_CACHE_DIR", raising=False)
    monkeypatch.setattr(clean, "why_unavailable", lambda: None)
    return tmp_path / "cache"


def fill():
    Cache("pages", str).put("key", "value")
    with scratch() as folder:
        (folder / "app.whl").touch()
        FileCache("downloads").put(KEY, folder / "app.whl")
    write(store(), ["a-new-kind/blob"])


@pytest.mark.parametrize("theirs", [[], THEIRS])
def test_all_of_gpubakes_files_go_and_all_others_stay(cache, theirs):
    expected = write(cache, theirs)
    fill()
    assert gpubake("clean", "--images").exit_code == 0
    result = gpubake("clean")
    assert result.stdout == f"removed a-new-kind, entries from {cache / STORE}\n"
    assert ("apt, engine, engine.lock" in result.stderr) == bool(theirs)
    assert gpubake("clean").stdout == "there is nothing to remove\n"
    assert files(cache) == expected


def test_cleaning_images_removes_only_what_describes_them(cache):
    builds, pages = Cache("builds", str), Cache("pages", str)
    builds.put("key", "value")
    pages.put("key", "value")
    assert "removed builds-1 from" in gpubake("clean", "--images").stdout
    assert (builds.get("key"), pages.get("key")) == (None, "value")


def test_a_users_folder_is_never_taken_over(cache):
    expected = write(cache, THEIRS)
    with pytest.raises(DiskError, match="engine, which holds files that it did not make"):
        PrivateEngine().start()
    owned.remove(store())
    expected |= write(cache, [f"{STORE}/entries/builds-1/{KEY}"])
    with pytest.raises(DiskError, match=f"{STORE}, which holds files that it did not make"):
        fill()
    gpubake("clean", "--images")
    gpubake("clean")
    assert files(cache) == expected


def test_an_engine_without_the_marker_is_known_by_its_settings(cache):
    write(cache, ["engine/data/layer"])
    (cache / "engine/daemon.json").write_text(json.dumps({"hosts": [f"unix://{PrivateEngine().socket}"]}))
    assert "removed the private engine" in gpubake("clean").stdout
    assert files(cache) == {}


def test_a_link_to_the_store_stays_and_no_link_in_it_is_followed(cache, tmp_path):
    (tmp_path / "disk").mkdir()
    cache.mkdir()
    (cache / STORE).symlink_to(tmp_path / "disk")
    expected = write(tmp_path / "mine", ["builds-1/report"])
    fill()
    (store() / "programs").symlink_to(tmp_path / "mine")
    (store() / "entries/builds-1").symlink_to(tmp_path / "mine")
    assert gpubake("clean", "--images").exit_code == gpubake("clean").exit_code == 0
    assert (cache / STORE).is_symlink() and not list((tmp_path / "disk").iterdir())
    assert files(tmp_path / "mine") == expected


def test_the_list_of_images_stays_while_their_engine_is_down(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_ENGINE", "system")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    fill()
    ledger.note("engine", KEY, "app:1")
    assert "removed a-new-kind, entries from" in gpubake("clean").stdout
    assert ledger.own_names("engine", KEY, ["app:1"]) == ["app:1"]


def test_an_index_cache_in_another_folder_is_cleaned_too(cache, tmp_path, project, index):
    expected = write(tmp_path / "index-cache", THEIRS)
    index.add("app", "1")
    project.lock()
    assert (tmp_path / "index-cache" / STORE).is_dir()
    gpubake("clean")
    assert files(tmp_path / "index-cache") == expected
