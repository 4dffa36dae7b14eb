"""The writer alone: real wheels in, a layer out, with the test base's own Python and no engine."""

import base64
import csv
import hashlib
import io
import random
import struct
import subprocess
import sys
import tarfile
import threading
import zipfile
import zlib
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from builder.build.system import open_system
from builder.errors import BadInput, NetworkError
from builder.images import blob_cache
from builder.images import layer as scanning
from builder.images.layer import scan_layer
from builder.images.layer_cache import read_layer
from builder.images.packing import packing, tar_header
from builder.images.stream import ForwardStream
from builder.layers.files import LayerFiles
from builder.layers.finish import Site, compile_batch, source_batches
from builder.layers.recipe import LostPaths, Recipe
from builder.layers.tools import tools_of
from builder.layers.writer import Writer
from builder.spec.lock import LockedFile
from builder.spec.target import host_arch
from tests.helpers.layers import entries, tar_of
from tests.helpers.subjects import fatbin, large_library
from tests.helpers.wheels import make_wheel, shared_library

SITE = Site("/opt/app", "/opt/app/lib/python3.11/site-packages", "x86_64")
PACKAGES = SITE.site_packages
LARGE = random.Random(1).randbytes(2**16) * 80


@pytest.fixture(scope="session")
def tools(base):
    return tools_of(open_system(base, host_arch()).image(host_arch()))


class Wheels:
    def __init__(self, folder, tools):
        self.folder, self.tools, self.paths, self.fetched = folder, tools, {}, []

    def add(self, name="app", **wheel):
        return self.lock(make_wheel(self.folder, name, "1.0", **wheel))

    def lock(self, path):
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        self.paths[sha256] = path
        name = path.name.split("-")[0]
        return LockedFile(name=name, version="1.0", index="pypi", filename=path.name, sha256=sha256, size=1)

    def fetch(self, file, _):
        self.fetched.append(file.name)
        return self.paths[file.sha256]

    def write(self, *wheels, compression="gzip", fresh=True, **more):
        with Writer(self.tools, self.fetch, compression, fresh=fresh) as writer:
            return writer.start(Recipe(name="layer", site=SITE, wheels=wheels, **more)).result().layer


@pytest.fixture
def wheels(tmp_path, tools):
    return Wheels(tmp_path, tools)


def record_of(files, name):
    rows = csv.reader(io.StringIO(files[f"{PACKAGES}/{name}-1.0.dist-info/RECORD"][2].decode()))
    return {path: rest for path, *rest in rows}


def stated(data):
    return [
        f"sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')}",
        str(len(data)),
    ]


def test_every_part_of_a_wheel_goes_to_its_place_and_record_is_true(wheels):
    files = {
        "app/__init__.py": "x = 1\n",
        "app/template.py": "{% not Python %}",
        "app/tests/test_it.py": "",
        "app/__pycache__/planted.cpython-311.pyc": "planted",
        "app/large.bin": LARGE,
        f"app/{'long-é' * 30}.txt": "named",
        "app-1.0.data/scripts/tool": "#!python\nprint(1)\n",
        "app-1.0.data/headers/app.h": "",
        "app-1.0.data/data/share/app.1": "manual",
        "app-1.0.data/purelib/beside.py": "",
    }
    found = entries(wheels.write(wheels.add(files=files, scripts={"run": "app.cli:Main.go"})).blob)
    regular = {path: data for path, (_, _, data) in found.items() if data is not None}
    assert regular["/opt/app/bin/tool"] == b"#!/opt/app/bin/python\nprint(1)\n"
    assert b"from app.cli import Main\n" in regular["/opt/app/bin/run"]
    assert regular[f"{PACKAGES}/app/large.bin"] == LARGE and regular["/opt/app/share/app.1"] == b"manual"
    assert "/opt/app/include/site/python3.11/app/app.h" in regular
    assert {path for path in regular if found[path][0] == 0o755} == {"/opt/app/bin/tool", "/opt/app/bin/run"}
    assert {stamp for _, stamp, _ in found.values()} == {(0, 0, 0)}
    compiled = {path.removeprefix(PACKAGES) for path in regular if path.endswith(".pyc")}
    assert compiled == {"/app/__pycache__/__init__.cpython-311.pyc", "/__pycache__/beside.cpython-311.pyc"}

    expected = {
        path.replace(f"{PACKAGES}/", "").replace("/opt/app/", "../../../"): stated(data)
        for path, data in regular.items()
        if not path.endswith(".pyc")
    }
    assert record_of(found, "app") == expected | {"app-1.0.dist-info/RECORD": ["", ""]}


def test_bytecode_is_used_until_its_source_is_edited(wheels, tools, tmp_path):
    layer = wheels.write(wheels.add(files={"app.py": "print((lambda: 0).__code__.co_filename)"}))
    subprocess.run(["tar", "-xzf", blob_cache.path_of(layer.blob), "-C", tmp_path], check=True)
    folder = tmp_path / PACKAGES[1:]

    def imported():
        command = [*tools.command("python3"), "-BSv", "-c", "import app"]
        done = subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True, check=True)
        return done.stdout.strip(), f"code object from '{folder}/__pycache__/app." in done.stderr

    assert imported()[1]
    (folder / "app.py").write_text("print('edited')")
    assert imported() == ("edited", False)


def test_bytecode_does_not_depend_on_what_its_process_did_before():
    star, pattern = ("/a.py", b"from os import *"), ("/b.py", b"pattern = '*'")
    assert (
        compile_batch([sys.executable], [pattern]).items()
        < compile_batch([sys.executable], [star, pattern]).items()
    )


PATHS = st.lists(
    st.one_of(st.integers(1, 110).map("x".__mul__), st.sampled_from(["a b", "é", "~" * 99])),
    min_size=1,
    max_size=5,
).map("/".join)


@given(
    PATHS,
    st.sampled_from([tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE]),
    PATHS,
    st.sampled_from([0, 1, 8**11 - 1, 8**11]),
    st.sampled_from([-1, 0, 1_700_000_000, 8**11]),
)
def test_tarfile_reads_back_every_header(name, kind, link, size, mtime):
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.mtime = kind, 0o1755, mtime
    member.size, member.linkname = size * member.isreg(), link * (member.issym() or member.islnk())
    with tarfile.open(fileobj=io.BytesIO(tar_header(member)), mode="r:", encoding="utf-8") as archive:
        assert archive.next().get_info() | {"chksum": 0} == member.get_info()


def test_both_compressions_hold_one_tar_and_a_large_file_keeps_its_deflate_stream(wheels):
    wheel = wheels.add(files={"app/large.bin": LARGE, "app/small.py": "x = 1"})
    gzip, zstd = (wheels.write(wheel, compression=each) for each in ("gzip", "zstd"))
    assert gzip.diff_id == zstd.diff_id == f"sha256:{hashlib.sha256(tar_of(zstd.blob)).hexdigest()}"
    assert tar_of(gzip.blob) == tar_of(zstd.blob) and zstd.blob.media_type.endswith("+zstd")
    packed, deflater = blob_cache.path_of(gzip.blob).read_bytes(), zlib.compressobj(wbits=-15)
    assert deflater.compress(LARGE) + deflater.flush() in packed
    assert gzip.blob.digest == f"sha256:{hashlib.sha256(packed).hexdigest()}"


@pytest.mark.parametrize(
    ("compression", "digest"), [("gzip", "3568b3ea9e68099b"), ("zstd", "34a875403822f990")]
)
def test_the_compressors_give_the_bytes_that_they_give_on_every_machine(compression, digest):
    with packing(compression) as packer:
        for number in range(400_000):
            packer.write(b"%d squared is %d\n" % (number, number**2))
    assert packer.layer.blob.digest[7:23] == digest


def test_the_checks_get_the_facts_that_reading_the_layer_would_give(wheels):
    files = {"app/libapp.so": shared_library("libapp.so", ("libcudart.so.13",)), "app/__init__.py": ""}
    blob = wheels.write(wheels.add(files=files), links={"/usr/local/app": "/opt/app"}).blob
    gathered = read_layer(blob.digest, None, binaries=True)
    assert gathered == scan_layer(ForwardStream([tar_of(blob)], "layer"), binaries=True)
    assert dict(gathered)[f"{PACKAGES}/app/libapp.so"].elf.needed == ("libcudart.so.13",)


@pytest.mark.parametrize(("version", "copies"), [(1, 0), (2, 1)])
def test_a_large_library_is_copied_only_if_its_layout_is_unusual(wheels, tmp_path, version, copies):
    code = fatbin("sm_90a")
    library = large_library(tmp_path, code[:4] + bytes([version]) + code[5:])
    with mock.patch.object(scanning, "_read_copy", wraps=scanning._read_copy) as copy:
        blob = wheels.write(wheels.add(files={"libapp.so": library})).blob
    node = dict(read_layer(blob.digest, None, binaries=True))[f"{PACKAGES}/libapp.so"]
    assert (node.elf.gpu_code, copy.call_count) == (("sm_90a",), copies)
    assert node.sha256 == hashlib.sha256(library).hexdigest()
    assert entries(blob)[f"{PACKAGES}/libapp.so"][2] == library


def test_a_venv_under_a_folder_named_tests_gets_bytecode():
    files, site = (
        LayerFiles(),
        Site("/ci/tests/venv", "/ci/tests/venv/lib/python3.11/site-packages", "x86_64"),
    )
    for name in ("app/main.py", "app/tests/test_main.py", "app/test/unit/a.py", "app/examples/demo.py"):
        files.write(f"{site.site_packages}/{name}", b"")
    assert source_batches(files, site) == [[f"{site.site_packages}/app/main.py"]]


def test_a_layer_is_cached_by_its_inputs_and_a_damaged_one_is_written_again(wheels, tmp_path):
    wheel = wheels.add(files={"app.py": f"x = {str(tmp_path)!r}"})
    first = wheels.write(wheel, fresh=False)
    assert wheels.write(wheel, fresh=False) == first and wheels.fetched == ["app"]
    with blob_cache.path_of(first.blob).open("r+b") as file:
        file.write(b"damage")
    assert wheels.write(wheel, fresh=False) == first and wheels.fetched == ["app"] * 2
    assert f"{PACKAGES}/app.py" in entries(first.blob)
    assert wheels.write(wheel, fresh=False, links={"/app": "opt/app"}) != first


@pytest.mark.parametrize("keep_record", [False, True])
def test_the_loser_of_a_clash_gives_up_its_copy(wheels, keep_record):
    wheel = wheels.add(files={"shared/both.py": "loser", "own.py": ""})
    found = entries(wheels.write(wheel, lost=(LostPaths("app", ("shared/both.py",), keep_record),)).blob)
    assert not [path for path in found if "/shared" in path]
    assert record_of(found, "app").get("shared/both.py") == (stated(b"loser") if keep_record else None)


def test_a_record_that_lies_is_made_true(wheels, tmp_path):
    path = make_wheel(tmp_path, "app", "1.0", files={"app.py": "x = 1"})
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"app.py": b"x = 22", "unlisted.txt": b"u"}).items():
            archive.writestr(name, data)
    record = record_of(entries(wheels.write(wheels.lock(path)).blob), "app")
    assert (record["app.py"], record["unlisted.txt"]) == (stated(b"x = 22"), stated(b"u"))


def with_member(name):
    def change(path):
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(name, "x")

    return change


def with_field(name, offset, change_by):
    """Changes a number in the directory's entry for a member: 16 is its CRC, 20 and 24 are its sizes."""

    def change(path):
        data = bytearray(path.read_bytes())
        place = data.rindex(name.encode()) - 46 + offset
        struct.pack_into("<I", data, place, (struct.unpack_from("<I", data, place)[0] + change_by) % 2**32)
        path.write_bytes(data)

    return change


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (with_member("../../../../../etc/passwd"), "leaves the folder"),
        (with_member("app-1.0.data/scripts/../../x"), "leaves the folder"),
        (with_member("/etc/passwd"), "leaves the folder"),
        (with_member("app-1.0.data/data/.wh.bin"), "would remove a file"),
        (with_member("app/small.txt"), "holds app/small.txt twice"),
        (with_member("app//small.txt"), "holds app/small.txt twice"),
        (with_member("app-1.0.data/purelib/app/small.txt"), "two of its files"),
        (with_member("app/small.txt/below"), "both a file and a folder"),
        (with_member("app-1.0.data/elsewhere/x"), "valid .data"),
        (with_member("other-1.0.dist-info/METADATA"), "not a valid wheel"),
        *(
            (with_field(name, offset, by), cause)
            for name in ("app/small.txt", "app/large.bin")
            for offset, by, cause in [
                (16, 1, "size and CRC"),
                (24, 1, "size and CRC"),
                (24, -1, "size and CRC"),
                (20, 1, "does not end"),
                (20, -2, "does not end"),
            ]
        ),
        (with_field("app/small.txt", 24, 2**31), "times its size"),
        (lambda path: path.write_bytes(b"no zip"), "not a valid wheel"),
    ],
)
def test_a_wheel_that_lies_or_leaves_its_folder_is_refused(wheels, tmp_path, damage, cause):
    path = make_wheel(
        tmp_path, "app", "1.0", files={"app/small.txt": "text " * 9, "app/large.bin": LARGE[: 2**18]}
    )
    damage(path)
    with pytest.raises(BadInput, match=cause):
        wheels.write(wheels.lock(path))


def test_a_script_cannot_be_named_out_of_bin(wheels):
    with pytest.raises(BadInput, match="leaves the folder"):
        wheels.write(wheels.add(scripts={"../../../usr/bin/sh": "app:main"}))


def test_the_first_failure_ends_a_layer_whose_download_has_stalled(wheels, tools):
    stalled, lost, resume = wheels.add("stalled"), wheels.add("lost"), threading.Event()

    def fetch(file, _):
        if file == stalled:
            resume.wait()
        raise NetworkError(f"{file.name} is gone")

    with (
        pytest.raises(NetworkError, match="lost is gone"),
        Writer(tools, fetch, "gzip", fresh=True) as writer,
    ):
        first, _ = (
            writer.start(Recipe(name=each.name, site=SITE, wheels=(each,))) for each in (stalled, lost)
        )
        first.result()
    resume.set()
