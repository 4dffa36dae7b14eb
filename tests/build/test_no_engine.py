"""`image --output` and `image --push` on a machine with no engine, on an existing system image."""

import json
import shutil
import signal
import subprocess
import sys
import tarfile
import threading

import pytest

from builder.build import assembly
from builder.images import transfer
from builder.images.stored import StoredImage, write_layout
from builder.layers.writer import Writer
from builder.registry.client import Registry
from builder.registry.reference import Reference
from builder.spec.fields import ARCHES
from builder.spec.target import host_arch
from tests.helpers.index import LocalIndex
from tests.helpers.layers import entries
from tests.helpers.stack import SITE, SmallStack
from tests.helpers.stack_elf import library

FOREIGN = next(arch for arch in ARCHES if arch != host_arch())
NATIVE = ("--arch", host_arch(), "--gpu", "none")


@pytest.fixture(autouse=True)
def _no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUBAKE_ENGINE", "system")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")


def image(stack, *flags, status=0):
    result = stack.run("image", "--system", stack.base, "--json", *flags)
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout) if result.stdout else result.stderr


def test_an_image_is_pushed_by_digest_with_its_system_image_and_no_tag(stack, registry):
    repository = Reference.parse(f"{registry.host}/sglang")
    record = image(stack, "--arch", "arm64", "--push", repository)
    assert record["reference"] == f"{repository}@{record['digest']}" and record["tag"] is None
    assert record["checks"]["linkage"] == "passed" and record["checks"]["imports"] == "skipped"
    assert Registry().tags(repository) == []
    pushed = StoredImage.of(transfer.from_registry(repository.at(record["digest"])))
    assert pushed.arch == "arm64" and {each.media_type[-4:] for each in pushed.blobs} == {"gzip"}
    assert [
        path
        for path in entries(*pushed.blobs[1:])
        if path.startswith(f"{SITE}/mooncake_transfer_engine.libs/")
    ]

    system = f"{repository}@{record['system']['digest']}"
    assert image(stack, "--arch", "arm64", "--push", repository, "--system", system, "--no-cache") == record


@pytest.mark.slow
def test_another_folder_mirror_and_cache_give_the_same_digest(stack, tmp_path, monkeypatch):
    first = image(stack, "--arch", "arm64", "--output", f"oci:{tmp_path}/first")
    with LocalIndex(tmp_path / "mirror") as mirror:
        monkeypatch.setenv("GPUBAKE_INDEX_PYPI", mirror.url)
        for name in ("GPUBAKE_CACHE_DIR", "GPUBAKE_INDEX_CACHE_DIR"):
            monkeypatch.setenv(name, str(tmp_path / "an odd: cache; $ORIGIN"))
        other = SmallStack(tmp_path / "elsewhere", mirror, stack.base)
        assert (
            image(other, "--arch", "arm64", "--output", f"oci:{tmp_path}/second")["digest"] == first["digest"]
        )
        assert mirror.bytes_sent > 0


def test_an_output_replaces_only_an_output_and_can_be_checked(stack, tmp_path):
    folder, archive = tmp_path / "out", tmp_path / "out.tar"
    for kind, path in (("oci", folder), ("oci-archive", archive)):
        digests = [
            image(stack, *NATIVE, "--output", f"{kind}:{path}", "--compression", each)["digest"]
            for each in ("zstd", "gzip")
        ]
        report = json.loads(stack.run("check", path, "--static", "--json").stdout)
        assert report["ok"] and report["digest"] == digests[1] != digests[0]
    with tarfile.open(archive) as saved:
        assert saved.getmember("blobs/sha256").isdir()  # Or only root can load it with Apptainer.
        assert {f"blobs/sha256/{each.name}" for each in (folder / "blobs/sha256").iterdir()} < set(
            saved.getnames()
        )

    (tmp_path / "theirs").mkdir()
    (notes := tmp_path / "theirs/notes").write_text("mine")
    for output in (f"oci:{notes.parent}", f"oci:{notes}", f"oci-archive:{notes}", f"oci-archive:{folder}"):
        assert "exists, and is not" in image(stack, *NATIVE, "--output", output, status=2)
    assert [path.read_text() for path in notes.parent.iterdir()] == ["mine"]


def test_an_image_that_fails_a_static_check_goes_nowhere(stack, tmp_path):
    needing = {"needed": ["libcudart.so.13", "libabsent.so.1"]}
    stack.add_native(
        "sglang-kernel", "0.4.9", lambda arch: {"sgl_kernel/ops.abi3.so": library(arch, **needing)}
    )
    assert not image(stack, *NATIVE, "--output", f"oci:{tmp_path}/out", status=1)["ok"]
    assert not (tmp_path / "out").exists()


def test_layers_are_pushed_while_others_are_written_but_a_failed_image_is_not(stack, registry, monkeypatch):
    repository, pushed = Reference.parse(f"{registry.host}/early"), threading.Event()
    push_blobs, write = transfer.push_blobs, Writer._write

    def last_layer_waits(self, recipe, *given):
        assert recipe.name != "layer-sglang" or pushed.wait(60)
        return write(self, recipe, *given)

    monkeypatch.setattr(assembly, "_SENT_EARLY_ABOVE_BYTES", 0)
    monkeypatch.setattr(Writer, "_write", last_layer_waits)
    monkeypatch.setattr(transfer, "push_blobs", lambda *given: (push_blobs(*given), pushed.set()))
    needing = {"needed": ["libcudart.so.13", "libabsent.so.1"]}
    stack.add_native("sglang-kernel", "0.4.9", lambda arch: {"sgl_kernel/ops.so": library(arch, **needing)})
    record = image(stack, *NATIVE, "--push", repository, "--no-cache", status=1)
    assert pushed.is_set() and Registry().find(repository.at(record["digest"])) is None


def test_a_system_image_can_be_a_layout_and_must_fit(stack, tmp_path):
    system = Registry().image(Reference.parse(stack.base), host_arch())
    write_layout(
        StoredImage.of(transfer.from_registry(system.reference)), tmp_path / "system", shutil.copyfile
    )
    flags = ("--system", f"oci:{tmp_path}/system", "--output", f"oci:{tmp_path}/out")
    assert image(stack, *NATIVE, *flags)["system"]["packages"]["python3"].startswith("3.11")
    assert f"has no image for {FOREIGN}" in image(stack, "--arch", FOREIGN, *flags, status=2)
    stack.set("image.toml", "image", "packages", ["ffmpeg", "patchelf"])
    assert "lacks the Debian packages ffmpeg\n" in image(stack, *NATIVE, *flags, status=2)


def test_what_needs_an_engine_is_named(stack, tmp_path):
    output = ("--output", f"oci:{tmp_path}/out")
    stack.set("image.toml", "image", "packages", ["never-built-before"])
    result = stack.run("image", *NATIVE, *output)
    assert result.exit_code == 3 and "--system" in result.stderr
    stack.set("image.toml", "image", "packages", [])
    stack.set("image.toml", "image", "steps", [{"run": "true"}])
    assert "[[image.steps]] needs an engine" in image(stack, *NATIVE, *output, status=3)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_stopped_run_keeps_its_finished_layers(stack, tmp_path, number, status):
    stack.set(
        "image.toml", "image", "venv", f"/opt/{tmp_path.name}-{stack.index.url.split(':')[2][:5]}".rstrip("/")
    )
    stack.lock(host_arch(), gpu="none")
    flags = (*NATIVE, "--output", f"oci:{tmp_path}/out")
    command = [sys.executable, "-m", "builder", "-C", stack.folder, "image", "--system", stack.base, *flags]
    resume = threading.Event()
    stack.index.intercept = lambda handler: "/sglang-0" in handler.path and resume.wait(120) and None
    waiting = {f"layer-{name}:" for name in ("cuda", "torch", "libraries", "kernels", "mooncake")}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while waiting:
            waiting -= set(next(process.stderr).split()[:1])
        process.send_signal(number)
        _, errors = process.communicate(timeout=60)
    resume.set()
    assert process.returncode == status and "Traceback" not in errors and not (tmp_path / "out").exists()
    stack.index.requests.clear()
    image(stack, *flags)
    assert {path.rpartition("/")[2][:8] for path in stack.index.requests if path.endswith(".whl")} == {
        "sglang-0"
    }
