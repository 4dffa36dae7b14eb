import hashlib
import os
import random
import signal
import subprocess
import sys
import threading

import pypi_simple
import pytest

from builder.index import settings
from builder.index.page import PAGES
from tests.helpers.index import LocalIndex
from tests.helpers.project import AMD64, PaperProject, linking


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("lacks", ["json", "ranges", "hashes", "a server"])
def test_every_kind_of_index_gives_the_same_lock(project, index, tmp_path, monkeypatch, lacks):
    index.add("app", "1", requires=["My_Lib"])
    index.add("my-lib", "1+cu130", files=linking(13), tag=AMD64)
    expected = project.lock()["packages"]
    monkeypatch.setenv("GPUBAKE_INDEX_CACHE_DIR", str(tmp_path / "another-cache"))
    if lacks == "a server":
        monkeypatch.setenv("GPUBAKE_INDEX_PYPI", index.folder.as_uri())
    else:
        setattr(index, lacks, False)
    assert PaperProject(tmp_path / "again").lock()["packages"] == expected


def test_a_large_wheel_is_not_downloaded(project, index):
    index.add("app", "1", files={"app/weights.bin": random.Random(0).randbytes(4 * 2**20)})
    project.lock()
    assert index.bytes_sent < 200_000


def test_an_extra_index_cannot_swap_a_wheel(project, index, tmp_path, monkeypatch):
    index.add("app", "1", requires=["private-a"])
    index.add("private-a", "99")
    with LocalIndex(tmp_path / "other") as other:
        other.add("app", "99")
        other.add("private-a", "1")
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", other.url)
        monkeypatch.setenv("GPUBAKE_INDEX_IN_HOUSE", other.url)
        project.declare(more='[indexes.in-house]\nurl = "wheels"\npackages = "private-*"\n')
        assert project.versions() == {"app": "1", "private-a": "1"}
    assert "/simple/private-a/" not in index.requests


def test_only_wheels_for_the_target_count(project, index):
    index.add("app", "1", tag="cp39-abi3-manylinux2014_x86_64")
    index.add("app", "2", tag="cp311-cp311-manylinux_2_39_x86_64")
    index.add("app", "3", tag="cp312-cp312-manylinux_2_28_x86_64")
    index.add("app", "4", tag="cp311-cp311-musllinux_1_2_x86_64")
    index.add("app", "5", requires_python=">=3.12")
    index.add("app", "6", tag="py3-none-any-cu13")
    index.add("app", "7", requires=["broken >>= 1"])
    assert project.versions() == {"app": "1"}


def test_markers_follow_the_target_and_not_the_host(project, index):
    index.add("app", "1", requires=["arm; platform_machine == 'aarch64'", "mac; sys_platform == 'darwin'"])
    index.add("arm", "1")
    assert list(project.versions()) == ["app"]
    assert list(project.versions("--arch", "linux/arm64")) == ["app", "arm"]


@pytest.mark.parametrize("as_json", [True, False])
def test_a_yanked_file_needs_an_exact_pin(project, index, as_json):
    index.json = as_json
    index.add("app", "1")
    index.details[index.add("app", "2").name] = {"yanked": True}
    assert project.versions() == {"app": "1"}
    assert "yanked" in project.refusal("--require", "app>1")
    assert "is yanked" in project.run("lock", "--require", "app==2").stderr


def test_a_pre_release_is_taken_when_nothing_else_will_do(project, index):
    index.add("app", "1", requires=["only-beta", "asked>=2b1", "plain"])
    for name, version in [
        ("only-beta", "1b1"),
        ("asked", "1"),
        ("asked", "2b2"),
        ("plain", "1"),
        ("plain", "2b1"),
    ]:
        index.add(name, version)
    assert project.versions() == {"app": "1", "only-beta": "1b1", "asked": "2b2", "plain": "1"}


def test_of_one_name_under_several_hashes_the_locked_one_stays(project, index):
    first = LocalIndex(index.folder / "1").add("app", "1", files={"app.py": "first"})
    assert project.lock()["packages"][0]["sha256"] == sha256(first)
    second = LocalIndex(index.folder / "2").add("app", "1", files={"app.py": "second"})
    project.declare(["app>0"])
    assert project.lock()["packages"][0]["sha256"] == sha256(first)
    assert project.lock("--upgrade")["packages"][0]["sha256"] == sha256(second)


@pytest.mark.parametrize("source", ["url", "netrc"])
def test_credentials_are_used_and_never_shown(project, index, tmp_path, monkeypatch, source):
    index.add("app", "1")
    index.credentials = "me:s3cr@t"
    assert "answered 401" in project.refusal(status=3)
    if source == "url":
        monkeypatch.setenv("GPUBAKE_INDEX_PYPI", index.url.replace("//", "//me:s3cr%40t@"))
    else:
        (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password s3cr@t\n")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    runs = [project.run("lock"), project.run("export")]
    index.credentials = "me:changed"
    runs.append(project.run("lock", "--upgrade"))
    assert [run.exit_code for run in runs] == [0, 0, 3]
    written = [p.read_bytes() for p in tmp_path.rglob("*") if p.is_file() and p.name != "netrc"]
    assert not any(b"s3cr" in data for data in (*written, *(run.output.encode() for run in runs)))


def test_credentials_stay_with_their_own_server(project, index, tmp_path, monkeypatch):
    seen = []
    with LocalIndex(index.folder) as files:
        files.intercept = lambda request: seen.append(request.headers["Authorization"])
        name = index.add("app", "1").name
        index.details[name] = {"url": files.url.replace("simple/", f"files/{name}")}
        monkeypatch.setenv("GPUBAKE_INDEX_PYPI", index.url.replace("//", "//me:secret@"))
        project.lock()
    assert set(seen) == {None}


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_index_is_asked_again(project, index, status):
    index.add("app", "1")
    index.intercept = lambda r: index.requests.count(r.path) < 3 and r.answer(status, b"", {"Retry-After": 0})
    assert project.versions() == {"app": "1"}
    index.intercept = lambda request: request.answer(status)
    assert f"answered {status}" in project.refusal("--upgrade", status=3)


@pytest.mark.parametrize("path", ["/simple/app/", "/files/"])
def test_a_cut_answer_is_asked_for_again_and_then_reported(project, index, path):
    index.add("app", "1")
    cuts = [99]

    def cut(request):
        if request.path.startswith(path) and cuts[0]:
            cuts[0] -= 1
            headers = {"Content-Length": 500, "Content-Range": "bytes 0-499/500", "Content-Type": "text/html"}
            return request.answer(200 if "simple" in path else 206, b"<a href=", headers)
        return False

    index.intercept = cut
    assert "cut short" in project.refusal(status=3)
    cuts[0] = 1
    assert project.versions() == {"app": "1"}


def test_wrong_bytes_are_reported_and_not_kept(project, index):
    index.ranges = False
    name = index.add("app", "1").name
    index.details[name] = {"hashes": {"sha256": "0" * 64}}
    assert f"should be {'0' * 64}" in project.refusal(status=3)
    index.details.clear()
    assert project.versions() == {"app": "1"}


def test_a_wheel_that_escapes_its_folder_is_refused(project, index):
    index.add("app", "1", files={"../../evil.py": ""})
    assert "outside the environment" in project.refusal(status=3)


@pytest.fixture
def stalled(index):
    asked, done = threading.Event(), threading.Event()
    index.intercept = lambda request: asked.set() or done.wait(30)
    yield asked
    done.set()


def test_a_stalled_index_is_given_up_on(project, stalled, monkeypatch):
    monkeypatch.setenv("GPUBAKE_HTTP_TIMEOUT", "0.1")
    assert "stalled for 0.1 s" in project.refusal(status=3)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_lock_ends_at_once_and_writes_nothing(project, stalled, number):
    command = [sys.executable, "-m", "builder", "-C", project.root, "lock"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert stalled.wait(60)
        run.send_signal(number)
        assert "Traceback" not in run.communicate(timeout=25)[1]
    assert run.returncode == 128 + number
    assert not (project.root / "constraints/locks").exists()


def test_offline_uses_the_cache_or_says_what_is_missing(project, index):
    index.add("app", "1")
    assert "not in the cache" in project.refusal("--offline", status=3)
    project.lock()
    index.add("app", "2")
    index.requests.clear()
    assert (project.versions("--offline", "--upgrade"), index.requests) == ({"app": "1"}, [])


@pytest.mark.parametrize("damage", [b"", b'{"sha256": "', b"\xff\x00", b"[]"])
def test_a_damaged_cache_is_read_again(project, index, tmp_path, damage):
    index.ranges = False
    index.add("app", "1", requires=["lib"])
    index.add("lib", "1")
    expected = project.versions()
    for path in (tmp_path / "index-cache").rglob("*"):
        if path.is_file():
            path.write_bytes(damage)
    assert "not in the cache" in project.refusal("--offline", "--upgrade", status=3)
    assert project.versions("--upgrade") == expected


def test_a_page_is_downloaded_again_only_if_it_has_changed(project, index):
    index.etags = True
    index.add("app", "1")
    project.lock()
    index.bytes_sent = 0
    assert project.versions("--upgrade") == {"app": "1"}
    assert index.bytes_sent == 0
    index.add("app", "2")
    assert project.versions("--upgrade") == {"app": "2"}
    assert project.versions("--upgrade", "--offline") == {"app": "2"}


def test_a_cached_page_that_is_damaged_and_still_parses_is_not_believed(project, index):
    index.etags = True
    wheel = index.add("app", "1")
    project.lock()
    (page,) = (p for p in PAGES.folder.iterdir() if b"app-1" in p.read_bytes())
    page.write_bytes(page.read_bytes().replace(b"app-1", b"app-3"))
    (package,) = project.lock("--upgrade")["packages"]
    assert package["filename"] == wheel.name


def test_the_main_index_comes_from_pips_settings(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = http://127.0.0.1:1/%20a\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    for name in ("PIP_INDEX_URL", "GPUBAKE_INDEX_PYPI"):
        monkeypatch.delenv(name, raising=False)
    assert settings.main_index().url == "http://127.0.0.1:1/%20a"
    monkeypatch.setenv("PIP_INDEX_URL", "http://127.0.0.1:2/")
    assert str(settings.main_index()) == "http://127.0.0.1:2/"


def test_with_no_setting_the_main_index_is_the_librarys_default(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_INDEX_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    for name in ("PIP_INDEX_URL", "GPUBAKE_INDEX_PYPI"):
        monkeypatch.delenv(name, raising=False)
    assert str(settings.main_index()) == pypi_simple.PYPI_SIMPLE_ENDPOINT
    monkeypatch.setitem(sys.modules, "pypi_simple", None)  # The second time, it is not imported.
    assert str(settings.main_index()) == pypi_simple.PYPI_SIMPLE_ENDPOINT
