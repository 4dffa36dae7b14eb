"""The small stack, built in the passes that a large image takes."""

import signal
import threading
import uuid

import pytest

from builder.engine.build_cache import cache_records
from builder.workflows import build
from builder.workflows.build_options import BuildOptions
from builder.workflows.lock_options import LockOptions
from tests.support.runs import spawn, wait_until
from tests.support.stack import derive

pytestmark = pytest.mark.engine


@pytest.fixture
def large(stack, monkeypatch):
    """No earlier run has left any layer of it in the engine."""
    stack.set("image.toml", "image", "venv", f"/opt/{uuid.uuid4().hex}")
    monkeypatch.setattr(build, "_LARGE", -1)
    return stack


def fetched(stack):
    """The wheels that the index has served since the last call, but for the installer."""
    names = [path.rpartition("/")[2] for path in stack.index.requests if path.endswith(".whl")]
    stack.index.requests.clear()
    return sorted(name for name in names if not name.startswith("uv-"))


def hold_sglang(stack, until):
    def intercept(handler):
        if "/sglang-0" in handler.path and handler.headers["User-Agent"].startswith("uv"):
            until()

    stack.index.intercept = intercept


@pytest.mark.parametrize(("arch", "below"), [("amd64", "mooncake"), ("arm64", "kernels")])
def test_lower_layers_are_unpacked_first_and_the_digest_is_the_same(
    large, engine, caplog, monkeypatch, tmp_path, arch, below
):
    caplog.set_level("INFO", "builder")
    lock = large.lock(arch)
    hold_sglang(large, lambda: wait_until(lambda: f"unpacking up to layer-{below}" in caplog.text))
    fetched(large)
    built = large.build(engine, arch, BuildOptions(no_cache=True))
    wheels = fetched(large)
    assert len(wheels) == len(set(wheels)) >= len(lock.packages)
    assert f"unpacking up to layer-{below}" in caplog.text and "WARNING" not in caplog.text
    same_lock = {"label": f"gpubake.lock.checksum={lock.checksum}"}
    with_parts = [each["Id"] for each in engine.client.api.images(filters=same_lock)]
    venv = large.project.spec.image.venv
    assert [each for each in with_parts if "gpubake.venv" not in engine.image(each)["Config"]["Labels"]] == []
    steps = [text for text in cache_records(engine).values() if "mount / from exec" in text and venv in text]
    assert steps and not [text for text in steps if "install-wheels" in text]

    monkeypatch.setattr(build, "_LARGE", 2**60)
    in_one_pass = large.build(engine, arch, BuildOptions(no_cache=True, export=tmp_path / "layout"))
    assert in_one_pass.digest == built.digest and "torch" in str(fetched(large))


@pytest.mark.parametrize("cache_is_kept", [True, False])
def test_layers_stay_cached_when_another_image_is_built_in_between(
    large, engine, monkeypatch, tmp_path, cache_is_kept
):
    monkeypatch.setattr(build, "keeps", lambda *_: cache_is_kept)
    exported = large.build(engine, "amd64", BuildOptions(export=tmp_path / "layout"))
    assert bool(list(large.folder.glob("build/logs/*-layer-torch.log"))) == cache_is_kept  # Made in parts.
    system = exported.system.context.removeprefix("docker-image://")
    derive(engine, system, "COPY --link other /other", {"other": str(uuid.uuid4())})
    fetched(large)
    monkeypatch.setattr(build, "_LARGE", 2**60)
    assert large.build(engine, "amd64").digest == exported.digest and fetched(large) == []

    bumped = large.add_sglang(body="bumped = True")
    large.lock("amd64", LockOptions(upgrade=()))
    fetched(large)
    large.build(engine, "amd64")
    assert fetched(large) == [bumped.name]


def test_a_part_that_fails_ends_the_others(large, engine):
    large.lock("amd64")
    resume, gave_up = threading.Event(), []

    def intercept(handler):
        if "/torch-" in handler.path:
            gave_up.append(not resume.wait(120))
        return "/nvidia_cuda_runtime-" in handler.path and handler.answer(404)

    large.index.intercept = intercept
    result = large.run("image", "--arch", "amd64")
    resume.set()
    assert result.exit_code == 3 and "(at layer-cuda)" in result.stderr and not any(gave_up), result.stderr


def test_ctrl_c_leaves_no_partial_image_and_the_next_run_keeps_the_finished_layers(large, engine):
    code = f"""
from pathlib import Path
from builder.engine.connect import connect
from builder.spec.lock import read_lock
from builder.spec.project import Project
from builder.workflows import build
build._LARGE = -1
folder = Path({str(large.folder)!r})
build.build_image(Project(folder), read_lock(next(folder.glob("constraints/locks/*.toml"))), connect())
"""
    same_lock = {"label": f"gpubake.lock.checksum={large.lock('amd64').checksum}"}
    before, resume = len(engine.client.api.images(filters=same_lock)), threading.Event()
    hold_sglang(large, lambda: resume.wait(120))
    with spawn(code) as process:
        assert any("unpacking up to layer-mooncake" in line for line in process.stderr)
        wait_until(lambda: len(engine.client.api.images(filters=same_lock)) > before)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    resume.set()
    assert process.returncode == 130 and "Traceback" not in errors
    assert len(engine.client.api.images(filters=same_lock)) == before
    fetched(large)
    large.build(engine, "amd64")
    assert [name for name in fetched(large) if not name.startswith("sglang-0")] == []
