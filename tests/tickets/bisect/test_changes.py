"""What changed, what moves together, and moving it, on root file systems in folders."""

import io
import json
import os
import shutil
import tarfile
from contextlib import contextmanager
from functools import partial

import pytest

from builder.images import blob_cache
from builder.images.stream import ForwardStream, members, unpacked
from builder.inventory.subject import ImageOrFolder
from builder.tickets.bisect.changes import ImagePair, group_changes
from builder.tickets.bisect.steps import LayerWriter
from tests.helpers.subjects import SITE, Link, package, write_folder

SYSTEM = {"/etc/os-release": "ID=debian\n", "/usr/lib/marker": "", "/bin/sh": ""}


@pytest.fixture
def pair(tmp_path, spec):
    """pair([files, ...], [files, ...]) compares GOOD and BAD."""

    def compared(good, bad):
        for name, parts in (("good", good), ("bad", bad)):
            write_folder(tmp_path / name, {k: v for part in (SYSTEM, *parts) for k, v in part.items()})
        return ImagePair(*(ImageOrFolder(name, tmp_path / name) for name in ("good", "bad")), spec)

    return compared


@pytest.fixture
def groups(pair):
    """Returns each group's names, with the names of those that it needs."""

    def grouped(good, bad, split=False):
        ends = pair(good, bad)
        found = group_changes(ends, split=split)
        assert all(need < number for number, group in enumerate(found) for need in group.needs)
        names = [" ".join(each.name for each in group.changes) for group in found]
        return {names[number]: {names[need] for need in group.needs} for number, group in enumerate(found)}

    return grouped


def kinds(ends):
    return {name: each.kind for name, each in ends.changes.items()}


def files_in(folder):
    found = {
        path: path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in folder.rglob("*")
    }
    return {str(path.relative_to(folder)): content for path, content in found.items()}


@contextmanager
def tar_of(root, asked, path):
    asked.append(path)
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.add(f"{root}{path}", path.rpartition("/")[2])
    yield ForwardStream([data.getvalue()], path)


def move(ends, tmp_path):
    """Applies a layer for each change to GOOD's folder, and returns the paths that were read from BAD."""
    asked = []
    readers = partial(tar_of, tmp_path / "good", []), partial(tar_of, tmp_path / "bad", asked)
    writer = LayerWriter(ends.good, ends.bad, *readers)
    for layer in list(writer.layers(ends.moves[name] for name in ends.changes)):
        stream = unpacked(ForwardStream([blob_cache.path_of(layer.blob).read_bytes()], "a layer"))
        for name, member in members(stream):
            path = tmp_path / f"good{name.replace('/.wh.', '/')}"
            if path.is_symlink() or not path.is_dir():
                path.unlink(missing_ok="/.wh." not in name)
            elif not member.isdir():
                shutil.rmtree(path)
            if member.isdir():
                path.mkdir(exist_ok=True)
            elif member.issym():
                path.symlink_to(member.linkname)
            elif "/.wh." not in name:
                path.write_bytes(stream.read(member.size))
    return asked


def editable(name, source):
    origin = json.dumps({"url": f"file:///src/my%20{name}", "dir_info": {"editable": True}})
    files = {f"{name}.pth": f"/src/my {name}\n", f"{name}-1.dist-info/direct_url.json": origin}
    return package(name, "1", files) | {f"/src/my {name}/{path}": text for path, text in source.items()}


def test_every_kind_of_change_is_seen_and_moving_them_all_turns_good_into_bad(pair, tmp_path):
    same = package("same", "1")
    good = [
        same,
        package("up", "1", {"up/__init__.py": "1", "up/old/gone.py": "", "up/shape": "", "up/libx.so.1": ""}),
        {f"{SITE}/up/__pycache__/__init__.cpython-311.pyc": "old", f"{SITE}/up/libx.so": Link("libx.so.1")},
        {f"{SITE}/up/old/__pycache__/gone.cpython-311.pyc": "old"},
        package("gone", "1"),
        package("patched", "1"),
        editable("own", {"own.py": "1", "dropped.py": ""}),
    ]
    bad = [
        same,
        package("up", "2", {"up/__init__.py": "2", "up/shape/now.py": "", "up/libx.so.2": ""}),
        {f"{SITE}/up/__pycache__/__init__.cpython-311.pyc": "new", f"{SITE}/up/libx.so": Link("libx.so.2")},
        package("new", "1"),
        package("patched", "1") | {f"{SITE}/patched/__init__.py": "edited in place"},
        editable("own", {"own.py": "2"}),
    ]
    ends = pair(good, bad)
    changed = {"up": "upgraded", "gone": "removed", "new": "added", "patched": "rebuilt", "own": "rebuilt"}
    assert kinds(ends) == changed
    assert ends.outside().files == ()
    move(ends, tmp_path)
    assert files_in(tmp_path / "good") == files_in(tmp_path / "bad")


def test_a_folder_goes_with_its_last_package_and_may_become_a_file(pair, tmp_path):
    good = [package(name, "1", {f"space/{name}.py": ""}) for name in "ab"]
    ends = pair([*good, package("c", "1", {"c/data/old": ""})], [package("c", "2", {"c/data": "new"})])
    move(ends, tmp_path)
    assert files_in(tmp_path / "good") == files_in(tmp_path / "bad")


def test_hard_links_and_long_names_move_and_a_large_neighbour_is_not_read(pair, tmp_path):
    def side(version):
        files = dict.fromkeys(["lib/a", "lib/b", "lib/" + "long" * 40], version)
        return [package("lib", version, files), package("large", "1", {"large.bin": bytes(2**25)})]

    ends = pair(side("1"), side("2"))
    (tmp_path / f"bad{SITE}/lib/b").unlink()
    os.link(tmp_path / f"bad{SITE}/lib/a", tmp_path / f"bad{SITE}/lib/b")
    assert sorted(move(ends, tmp_path)) == [f"{SITE}/{name}" for name in ("lib", "lib-2.dist-info", "lib/b")]
    assert files_in(tmp_path / "good") == files_in(tmp_path / "bad")


def test_what_an_installer_adds_is_no_change(pair):
    def installed(by):
        added = {"lib-1.dist-info/INSTALLER": by, "lib/__pycache__/a.cpython-311.pyc": by}
        files = package("lib", "1", {"lib/a.py": "", **added})
        files[f"{SITE}/lib-1.dist-info/RECORD"] += b"../../../bin/lib,,\n"
        return [files | {"/opt/venv/bin/lib": by}]

    assert kinds(pair(installed("pip"), installed("uv"))) == {}


def test_a_package_moves_between_environments_in_different_places(pair, tmp_path):
    other = "/usr/local/lib/python3.11/dist-packages"
    new = package("lib", "2", site=other) | {"/usr/local/bin/lib": "#!/usr/bin/python3 -E\nmain()\n"}
    new[f"{other}/lib-2.dist-info/RECORD"] += b"../../../bin/lib,,\n"
    python = {"/opt/venv/bin/python3.11": ""}
    ends = pair([package("lib", "1"), package("same", "1"), python], [new, package("same", "1", site=other)])
    assert kinds(ends) == {"lib": "upgraded"}
    move(ends, tmp_path)
    assert (tmp_path / f"good{SITE}/lib/__init__.py").read_text() == "__version__ = '2'\n"
    assert (tmp_path / "good/opt/venv/bin/lib").read_text() == "#!/opt/venv/bin/python3.11 -E\nmain()\n"


def test_files_of_no_package_and_debian_packages_lie_outside(pair):
    def side(number):
        status = f"Package: libfoo\nStatus: install ok installed\nVersion: {number}\n"
        debian = {"/var/lib/dpkg/status": status, "/var/lib/dpkg/info/libfoo.list": "/usr/lib/libfoo.so\n"}
        by_apt = {f"{SITE}/yaml-{number}.egg-info": f"Name: yaml\nVersion: {number}\n"}
        own = dict.fromkeys(["/usr/lib/libfoo.so", "/etc/app.conf", "/var/log/noise"], number)
        return [package("lib", "1"), debian, by_apt, own]

    ends = pair(side("1"), side("2"))
    outside = ends.outside()
    assert kinds(ends) == {}
    assert [(each.name, each.before, each.after) for each in outside.debian] == [("libfoo", "1", "2")]
    assert outside.files == ("/etc/app.conf", f"{SITE}/yaml-1.egg-info", f"{SITE}/yaml-2.egg-info")


def test_packages_cannot_move_between_pythons(pair):
    ends = pair([package("lib", "1")], [package("lib", "1", site=SITE.replace("3.11", "3.12"))])
    assert "3.11" in ends.obstacle and "3.12" in ends.obstacle and not ends.versions_differ


def test_requirements_say_what_moves_together(groups):
    good = [package("app", "1", requires=["zed==1", "lib", "old"]), package("zed", "1"), package("old", "1")]
    bad = [
        package("app", "2", requires=["zed==2", "lib>=2", "new"]),
        package("zed", "2"),
        package("new", "1"),
    ]
    good, bad = [*good, package("lib", "1")], [*bad, package("lib", "2")]
    found = {"lib": set(), "new": set(), "app zed": {"lib", "new"}, "old": {"app zed", "lib", "new"}}
    assert groups(good, bad) == found
    assert groups(good, bad, split=True) == {name: set() for name in ("app", "zed", "lib", "new", "old")}


def test_a_requirement_that_bad_itself_breaks_ties_nothing(groups):
    good = [package("app", "1", requires=["lib<2"]), package("lib", "1")]
    bad = [package("app", "2", requires=["lib<2"]), package("lib", "2")]
    assert groups(good, bad) == {"app": set(), "lib": set()}


def test_rules_variants_and_shared_files_tie_packages(groups):
    def side(version, *more):
        plain = [package(name, version) for name in ("flashinfer-python", "flashinfer-cubin")]
        shared = [
            package(name, version, {"space/__init__.py": "", f"space/{name}.py": version}) for name in "ab"
        ]
        return [*plain, *shared, *more]

    good = side("1", package("cupy-cuda12x", "1"), package("before", "1", {"renamed.py": "1"}))
    bad = side("2", package("cupy-cuda13x", "1"), package("after", "1", {"renamed.py": "2"}))
    together = {"flashinfer-cubin flashinfer-python", "cupy-cuda13x cupy-cuda12x", "after before"}
    assert groups(good, bad) == {name: set() for name in (*together, "a", "b")}


def test_the_largest_change_comes_first(groups):
    good = [package(name, "1") for name in ("a", "z")]
    assert list(groups(good, [package("a", "2"), package("z", "2", {"z.bin": "z" * 9999})])) == ["z", "a"]
