"""`doctor` and `clean`."""

import json
from pathlib import Path

import pytest

from builder.cache import store
from builder.engine import ledger
from builder.engine.buildx import BuildRequest, run_build, store_exporter
from builder.host import binfmt, emulation
from builder.host.connect import connect
from builder.host.private import PrivateEngine
from builder.spec.fields import ARCHES
from tests.helpers.cli import gpubake
from tests.helpers.registry import closed_port

pytestmark = pytest.mark.engine


def doctor(stack, *arguments):
    result = stack.run("doctor", "--json", *arguments)
    return result.exit_code, {item["name"]: item for item in json.loads(result.stdout)["items"]}


def build(engine, folder, parent, cache="gpubake-uv"):
    mount = f"--mount=type=cache,id={cache},target=/cache"
    (folder / "Dockerfile").write_text(
        f'FROM {parent}\nLABEL gpubake.lock={cache}\nRUN {mount} ["/tini", "--version"]\n'
    )
    described = BuildRequest(
        context=folder, platform=f"linux/{engine.arch}", output=store_exporter(engine, "zstd"), network="none"
    )
    return run_build(engine, described, doing="build")


def test_doctor_reports_a_machine_that_is_ready(engine, stack):
    status, items = doctor(stack)
    assert status == 0
    assert list(items) == ["engine", "buildkit", "store", "amd64", "arm64", "disk", "apt", "index", "base"]
    assert sorted(items[arch]["detail"] for arch in ARCHES) == ["emulated", "native"]
    assert items["base"]["detail"].startswith(f"{stack.base}@sha256:")
    assert f"Docker {engine.version}" in stack.run("doctor", "--offline").stdout


def test_doctor_sets_nothing_up_and_says_what_would_be(own_cache, unbuilt_stack, monkeypatch):
    base = {"reference": f"127.0.0.1:{closed_port()}/debian:12", "glibc": "2.36", "python": "3.11"}
    unbuilt_stack.set("bases.toml", "bases", "debian12", {**base, "bootstrap": "bookworm"})
    monkeypatch.setenv("GPUBAKE_APT_MIRROR", "http://me:hunter2@127.0.0.1:1/debian")
    status, items = doctor(unbuilt_stack)
    assert (status, items["base"]["status"]) == (0, "warning")
    assert "will set up a private one" in items["engine"]["detail"]
    assert "a stand-in from the package mirror" in items["base"]["detail"]
    assert "hunter2" not in json.dumps(items)
    assert not (own_cache / "engine").exists()

    status, items = doctor(unbuilt_stack, "--base", f"127.0.0.1:{closed_port()}/other:1")
    assert (status, items["base"]["status"]) == (3, "error")


def test_clean_removes_the_private_engine_and_its_emulator_and_no_others(
    engine, own_cache, import_tiny, tmp_path
):
    own, private = connect(), PrivateEngine()
    foreign = next(arch for arch in ARCHES if arch != own.arch)
    emulation.require(own, foreign)
    entry = binfmt.registered(private.name, foreign)
    import_tiny(own, "localhost/gpubake/base:1")
    image = build(own, tmp_path, "localhost/gpubake/base:1")
    (store() / "bases").mkdir()
    (own_cache / "notes.txt").write_text("the user's")

    assert gpubake("clean", "--images").exit_code == 0
    assert own.image(image) is None
    assert own.client.images.list() == []
    assert not own.client.df()["BuildCache"]
    assert (store() / "bases").exists()

    result = gpubake("clean")
    assert "removed the private engine" in result.stdout
    assert [path.name for path in own_cache.iterdir()] == ["notes.txt"]
    assert (private.pid(), private.runtime.exists()) == (None, False)
    assert private.name not in Path("/proc/mounts").read_text()
    assert not list(Path("/sys/fs/cgroup").glob(f"*/{private.name}"))
    if entry.name.startswith(private.name):  # Otherwise the machine has an emulator of its own.
        assert f"removed {foreign} emulation" in result.stdout
        assert not list(Path("/run").glob(f"gpubake-*-binfmt/{entry.name}"))
    assert emulation.can_run(engine, foreign)
    assert gpubake("clean").stdout == "there is nothing to remove\n"


@pytest.mark.slow
def test_clean_leaves_the_users_own_images_volumes_and_caches(
    second_engine, own_cache, import_tiny, monkeypatch, tmp_path
):
    monkeypatch.setenv("GPUBAKE_ENGINE", "system")
    monkeypatch.setenv("DOCKER_HOST", second_engine.host)
    engine = connect()
    theirs = import_tiny(engine, "localhost/theirs:1")
    engine.client.api.tag(theirs, "localhost/gpubake/pinned", "1")
    ours = build(engine, tmp_path, "localhost/theirs:1")
    engine.tag(ours, "localhost/sglang:1")
    kept = build(engine, tmp_path, "localhost/theirs:1", cache="gpubake-apt")
    engine.tag(kept, "docker.io/library/sglang:2")
    engine.client.api.tag(kept, "localhost/production", "1")
    also_elsewhere = import_tiny(engine, "localhost/elsewhere:1")
    ledger.note("another engine", also_elsewhere, "localhost/elsewhere:1")
    with monkeypatch.context() as by_the_user:
        by_the_user.setattr(type(engine), "remember", lambda *_: None)
        on_top = build(engine, tmp_path, "localhost/sglang:1", cache="theirs")
    engine.client.volumes.create("theirs")

    result = gpubake("clean")
    assert result.exit_code == 0, result.stderr
    assert {image.id: image.tags for image in engine.client.images.list()} == {
        theirs: ["localhost/theirs:1"],
        on_top: [],
        kept: ["localhost/production:1"],
        also_elsewhere: ["localhost/elsewhere:1"],
    }
    assert [volume.name for volume in engine.client.volumes.list()] == ["theirs"]
    mounts = [
        each["Description"] for each in engine.client.df()["BuildCache"] if "cachemount" in each["Type"]
    ]
    assert [mount.rpartition(" ")[2] for mount in mounts] == ['"/theirs"']
