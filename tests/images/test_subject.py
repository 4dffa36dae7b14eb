import gzip
import json
import subprocess
import tarfile

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from builder.engine.engine import Engine
from builder.errors import BadInput
from builder.images import layer, local, stream
from builder.images.layer_cache import LAYERS
from builder.inventory.opening import is_subject_path, open_subject
from builder.spec.embedded import LOCK_PATH
from builder.spec.load import packaged_constraints
from tests.helpers.cli import gpubake
from tests.helpers.programs import program
from tests.helpers.subjects import (
    ARCH,
    OTHER_ARCH,
    PACKERS,
    SITE,
    Link,
    image,
    kernel_library,
    layout_files,
    own_results,  # noqa: F401
    package,
    runtime,
    saved_files,
    tar_of,
    write_folder,
)

DPKG = """Package: libc6
Status: install ok installed
Version: 2.36-9

Package: old
Status: deinstall ok config-files
Version: 1
"""


def layers():
    ops = kernel_library("sm_90", needed=("libcudart.so.13",))
    system = {"/etc/os-release": "", "/usr/bin/python3": "", "/var/lib/dpkg/status": DPKG}
    return [system, runtime(13), package("Some_Kernels", "1.0", {"k/ops.so": ops}, requires=["numpy"])]


def everything():
    return {path: data for files in layers() for path, data in files.items()}


def file_of(folder, data):
    (folder / "image.tar").write_bytes(data)
    return folder / "image.tar"


def read(subject, **options):
    with open_subject(str(subject), **options) as opened:
        opened.inventory  # noqa: B018 - Its files are read while it is open.
        return opened


def assert_is_the_stack(subject, arch=ARCH):
    inventory = subject.inventory
    assert list(inventory.packages) == ["nvidia-cuda-runtime", "some-kernels"]
    kernels = inventory.packages["some-kernels"]
    assert (kernels.version, kernels.requires, kernels.cuda) == ("1.0", ("numpy",), 13)
    assert (inventory.arch, inventory.python, inventory.kernels) == (
        arch,
        "3.11",
        {"some-kernels": ("sm_90",)},
    )
    assert subject.debian == ({"libc6": "2.36-9"} if subject.whole_system else {})


KINDS = {
    "root file system": lambda at: write_folder(at, everything()),
    "venv": lambda at: write_folder(at, everything()) / "opt/venv",
    "site-packages": lambda at: write_folder(at, everything()) / SITE[1:],
    "renamed site-packages": lambda at: (write_folder(at, everything()) / SITE[1:]).rename(at / "x"),
    "layout": lambda at: image(at, *layers()),
    "zstd layout": lambda at: image(at, *layers(), packer="zstd"),
    "plain layout": lambda at: image(at, *layers(), packer=""),
    "index": lambda at: image(at, *layers(), arches=(OTHER_ARCH, ARCH)),
    "OCI archive": lambda at: file_of(at, tar_of(layout_files(*layers()))),
    "zstd OCI archive": lambda at: file_of(at, zstandard.compress(tar_of(layout_files(*layers())))),
    "docker save": lambda at: file_of(at, tar_of(saved_files(*layers()))),
    "docker save | gzip": lambda at: file_of(at, gzip.compress(tar_of(saved_files(*layers())))),
    "docker export": lambda at: file_of(at, tar_of(everything())),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_every_kind_of_subject_gives_the_same_inventory(tmp_path, make):
    path = make(tmp_path)
    assert is_subject_path(path)
    assert_is_the_stack(read(path))
    assert_is_the_stack(read(path))  # Now from the layers that were kept.


@pytest.mark.engine
@pytest.mark.parametrize("arch", [ARCH, OTHER_ARCH])
@pytest.mark.parametrize("way", ["get_archive", "get_image", "export"])
def test_a_local_image_is_read_from_the_engine(tmp_path, engine, monkeypatch, arch, way):
    name = f"localhost/gpubake-test/subject:{arch}"
    engine.client.images.load(tar_of(layout_files(*layers(), arches=(arch,), name=name)))
    if way == "export":
        monkeypatch.setattr(Engine, "containerd_store", False)
    elif way == "get_image":
        monkeypatch.setattr(local, "CONTAINERD_BLOBS", "where-containerd-keeps-nothing")
    for other in {"get_archive", "get_image", "export"} - {way}:
        monkeypatch.setattr(engine.client.api, other, None)
    try:
        assert_is_the_stack(read(name, engine=engine), arch)
        assert engine.client.containers.list(all=True, filters={"ancestor": name}) == []
        monkeypatch.setattr(engine.client.api, way, None)
        assert_is_the_stack(read(name, engine=engine), arch)  # Now from what was kept.
        with pytest.raises(BadInput, match=f"is an image for {arch}"):
            read(name, engine=engine, arch=({ARCH, OTHER_ARCH} - {arch}).pop())
    finally:
        engine.client.images.remove(name)


@pytest.mark.engine
def test_of_a_changed_local_image_only_the_new_layer_is_fetched(engine, monkeypatch):
    names = [f"localhost/gpubake-test/subject:{tag}" for tag in ("before", "after")]
    for name, top in zip(names, ({"/a": "1"}, {"/a": "22"}), strict=True):
        engine.client.images.load(tar_of(layout_files(*layers(), top, arches=(ARCH,), name=name)))
    fetched, get_archive = [], engine.client.api.get_archive
    try:
        read(names[0], engine=engine)
        monkeypatch.setattr(engine.client.api, "get_image", None)
        monkeypatch.setattr(
            engine.client.api, "get_archive", lambda *a: fetched.append(a[1]) or get_archive(*a)
        )
        with open_subject(names[1], engine=engine) as subject:
            assert subject.tree.node("/a").size == 2
            layers_fetched = [d for d, _ in subject.layers if any(d[7:] in path for path in fetched)]
            assert layers_fetched == [subject.layers[-1][0]]
    finally:
        for name in names:
            engine.client.images.remove(name)


@pytest.mark.engine
@pytest.mark.slow
def test_an_image_whose_pull_skipped_a_layer_is_read_from_its_registry(engine, registry, tmp_path, caplog):
    """Docker 28 fetches no layer that it has unpacked from another blob (moby issue 49784)."""
    first, second, shared = "localhost/gpubake-test/subject:zstd", f"{registry.host}/stack:gzip", layers()
    shared.insert(0, {"/only-here": str(tmp_path)})
    engine.client.images.load(tar_of(layout_files(*shared, packer="zstd", name=first)))
    layout = image(tmp_path, *shared, {"/a": "1"}, labels={"ours": "yes"})
    subprocess.run([program("crane"), "push", layout, second], check=True)
    try:
        engine.docker("pull", second, doing="pull")
        whole = bool(engine.image(second)["Architecture"])
        with open_subject(second, engine=engine) as subject:
            assert subject.tree.exists("/only-here") and subject.inventory.labels == {"ours": "yes"}
        assert ("from its registry" in caplog.text) != whole
    finally:
        for name in (first, second):
            engine.remove_image(name)


@pytest.mark.engine
@pytest.mark.slow
def test_an_embedded_lock_past_the_limit_is_ignored_and_not_cut_short(stack, engine, monkeypatch):
    lock = stack.lock()
    with open_subject(stack.build(engine).digest, engine=engine) as subject:
        monkeypatch.setattr(local, "MAX_KEPT_BYTES", len(lock.text.encode()))
        assert subject.untouched_lock() == lock
        monkeypatch.setattr(local, "MAX_KEPT_BYTES", len(lock.text.encode()) - 1)
        assert subject.untouched_lock() is None


def test_a_remote_image_is_read_for_either_architecture(tmp_path, registry, monkeypatch):
    lock = next((packaged_constraints() / "locks").glob("*.toml")).read_text()
    layout = image(tmp_path, *layers(), {LOCK_PATH: lock}, arches=(OTHER_ARCH, ARCH))
    subprocess.run([program("crane"), "push", layout, f"{registry.host}/stack:1"], check=True)
    scanned, scan = [], layer.scan_layer
    monkeypatch.setattr(
        "builder.images.layer_cache.scan_layer", lambda *a, **k: scanned.append(1) or scan(*a, **k)
    )
    with open_subject(f"docker://{registry.host}/stack:1") as subject:
        assert (subject.untouched_lock().text, len(scanned)) == (lock, 1)
    assert_is_the_stack(read(f"docker://{registry.host}/stack:1"))
    assert_is_the_stack(read(f"docker://{registry.host}/stack:1", arch=OTHER_ARCH), OTHER_ARCH)
    assert len(scanned) == 5  # The architectures share their layers here, and each is read once in full.
    result = gpubake("check", f"docker://{registry.host}/stack:2")
    assert (result.exit_code, "is not in the registry" in result.stderr) == (2, True)


def test_layers_stack_as_a_container_sees_them(tmp_path):
    lower = {
        "/a/gone": "1",
        "/a/kept": "1",
        "/b/old": "1",
        "/c/deep/file": "1",
        "/lib": Link("usr/lib"),
        "/usr/lib/": "",
    }
    upper = {
        "/a/.wh.gone": "",
        "/b/new": "22",
        "/b/.wh..wh..opq": "",
        "/c": "now a file",
        "/lib/through": "333",
        "/hard": Link("a/kept", hard=True),
    }
    tree = read(image(tmp_path, lower, upper)).tree
    files = {path: node.size for path, node in tree.walk() if node.kind == "file"}
    assert files == {"/a/kept": 1, "/b/new": 2, "/c": 10, "/usr/lib/through": 3, "/hard": 1}
    assert sorted(path for path, _ in tree.hidden) == ["/a/gone", "/b/old", "/c/deep/file"]


def test_links_never_leave_the_root(tmp_path):
    outside = write_folder(tmp_path, {"secret": "outside"}) / "secret"
    links = {"absolute": str(outside), "relative": "../secret", "loop": "loop", "inside": "../../../etc/name"}
    files = {"etc/name": "inside", "usr/x": ""} | {name: Link(target) for name, target in links.items()}
    tree = read(write_folder(tmp_path / "root", files)).tree
    assert [tree.text(f"/{name}") for name in links] == [None, None, None, "inside"]


def test_a_layout_does_not_follow_a_blob_out_of_its_folder(tmp_path):
    layout = image(tmp_path, *layers())
    blob = max((layout / "blobs/sha256").iterdir(), key=lambda path: path.stat().st_size)
    blob.symlink_to(blob.rename(tmp_path / "elsewhere"))
    with pytest.raises(BadInput, match="is incomplete"):
        read(layout)


def test_the_environment_is_the_one_on_path(tmp_path):
    system = "/usr/local/lib/python3.11/dist-packages"
    files = package("a", "1", site=system) | package("b", "1", site=system) | package("c", "1")
    files |= {"/opt/venv/bin/python3": "", "/opt/venv/pyvenv.cfg": "include-system-site-packages = false"}
    assert list(read(image(tmp_path, files)).inventory.packages) == ["c"]
    assert list(read(image(tmp_path, files, env={"PATH": "/usr/bin"})).inventory.packages) == ["a", "b"]
    files["/opt/venv/pyvenv.cfg"] = "include-system-site-packages = true\r\n"
    assert list(read(image(tmp_path, files)).inventory.packages) == ["a", "b", "c"]


def test_an_origin_loses_its_password(tmp_path):
    origin = json.dumps({"url": "https://me:secret@example.invalid/a", "dir_info": {"editable": True}})
    files = package("a", "1") | {f"{SITE}/a-1.dist-info/direct_url.json": origin}
    found = read(image(tmp_path, files), binaries=False).inventory.packages["a"]
    assert (found.url, found.editable) == ("https://example.invalid/***", True)


def test_a_large_elf_file_is_read_like_a_small_one(tmp_path, monkeypatch):
    monkeypatch.setattr(layer, "_MAX_IN_MEMORY", 100)
    monkeypatch.setattr(stream, "CHUNK", 1000)
    assert_is_the_stack(read(image(tmp_path, *layers())))


def bomb():
    """A layer of some 40 kB that holds 1 TB of zeros, or would if it went on."""
    member = tarfile.TarInfo("zeros.pyc")
    member.size = 2**40
    return zstandard.compress(member.tobuf()) + zstandard.compress(bytes(2**26)) * 20


def with_wrong_blob():
    files = layout_files(*layers(), packer="")
    name = max(files, key=lambda each: len(files[each]))
    return files | {name: files[name].replace(b"Version", b"Virsion")}


BAD = {
    "climbs out": lambda at: image(at, {"usr/../../etc/passwd": "x"}),
    "which climbs": lambda at: image(at, {"x": Link("../../etc/passwd", hard=True)}),
    "with `..`": lambda at: file_of(at, tar_of(layout_files(*layers()) | {"../x": ""})),
    "decompression bomb": lambda at: image(at, bomb()),
    "refused as a decompression bomb": lambda at: file_of(at, bomb()),
    "do not match its digest": lambda at: write_folder(at, with_wrong_blob()),
    "cut short": lambda at: file_of(at, tar_of(saved_files(*layers()))[:15000]),
    "damaged or cut short": lambda at: image(at, gzip.compress(tar_of(everything()))[:-200]),
    "neither a folder nor a tar": lambda at: file_of(at, b"torch==2.9.1\n"),
    "does not exist": lambda at: at / "nothing",
    "no Python package and no ELF": lambda at: write_folder(at, {"notes.txt": ""}),
    "an image for s390x": lambda at: image(at, *layers(), arches=("s390x",)),
}


@pytest.mark.parametrize(("message", "make"), BAD.items(), ids=BAD)
def test_a_bad_subject_gets_a_clear_error(tmp_path, message, make):
    result = gpubake("check", "--static", make(tmp_path))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_an_architecture_that_is_not_there_is_named(tmp_path):
    with pytest.raises(BadInput, match=f"has no image for {OTHER_ARCH}; it has {ARCH}"):
        read(image(tmp_path, *layers()), arch=OTHER_ARCH)


@settings(max_examples=150)
@given(st.sampled_from(list(PACKERS)), st.data())
def test_a_damaged_layer_is_read_or_refused(packer, data):
    blob = bytearray(PACKERS[packer](tar_of({"a/b": "text", "a/" + "n" * 200: Link("b"), "c.so": "\x7fELF"})))
    for place, byte in data.draw(st.lists(st.tuples(st.integers(0, len(blob) - 1), st.integers(0, 255)))):
        blob[place] = byte
    try:
        found = layer.scan_layer(
            stream.ForwardStream([bytes(blob[: data.draw(st.integers(0, len(blob)))])], "x"), binaries=True
        )
    except BadInput as error:
        assert str(error).startswith("x ")
    else:
        assert len(list(layer.merge_layers([found]).walk())) <= 5


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:40] + b"!" + data[41:], bytes.lower]
)
def test_a_damaged_cached_layer_is_read_again(tmp_path, caplog, damage):
    layout = image(tmp_path, *layers())
    before = read(layout).inventory
    for path in LAYERS.folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert read(layout).inventory == before
    assert caplog.text.count("is damaged, and is ignored") == 3
