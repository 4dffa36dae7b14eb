"""`gpubake image` on the small stack: when all goes well, and when it does not."""

import json
import re
import signal
import subprocess
import sys
import threading
import uuid

import pytest

from builder.build import image as build
from builder.engine import buildx
from builder.engine.engine import Engine
from builder.resolve.options import LockOptions
from tests.helpers.stack_probe import python

pytestmark = pytest.mark.engine


@pytest.fixture
def name():
    """A name that no other test has in the engine."""
    return f"localhost/gpubake/test-{uuid.uuid4().hex[:12]}"


def tags(engine, name):
    return [tag for image in engine.client.api.images(name) for tag in image["RepoTags"]]


def start(stack, *arguments):
    command = [sys.executable, "-m", "builder", "-C", stack.folder, "image", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def make_unique(stack):
    """A layer that no earlier run has left in the build cache."""
    return stack.add_sglang(body=f"# {uuid.uuid4()}")


@pytest.mark.parametrize(("arch", "mooncake"), [("amd64", "0.3.13.post1"), ("arm64", "0.3.7.post2")])
def test_it_ends_with_a_reference_that_runs(stack, engine, name, monkeypatch, arch, mooncake):
    result = stack.run("image", "--arch", arch, "--cuda", "13.0", "--tag", name)
    assert result.exit_code == 0, result.stderr
    assert re.fullmatch(rf"{name}@sha256:[0-9a-f]{{64}}\n", result.stdout)
    assert ("--without-rule gb200-mooncake" in result.stderr) == (arch == "arm64")
    code = (
        "import mooncake.engine, os; open(os.path.expanduser('~/.cache/x'), 'w'); print(mooncake.__version__)"
    )
    assert python(engine, result.stdout.strip(), code, user="12345") == mooncake

    (path,) = (stack.folder / "build/records").iterdir()
    record = json.loads(path.read_text())
    assert (record["format"], record["ok"], record["reference"]) == (1, True, result.stdout.strip())
    assert tags(engine, name) == [f"{name}:{path.stem}"] == [record["tag"]]
    assert "@sha256:" in record["base"] and record["system"]["packages"]["python3"]
    assert record["buildkit"] == ""  # It made no layer above the system image.

    # With nothing changed, neither BuildKit nor the index is asked.
    monkeypatch.setattr(buildx, "_build", None)
    stack.index.requests.clear()
    again = stack.run("image", "--arch", arch, "--tag", name, "--json")
    assert json.loads(again.stdout) == record and not stack.index.requests


def test_an_image_that_fails_a_check_gets_no_name(stack, engine, name):
    stack.break_import()
    result = stack.run("image", "--tag", name)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "libabsent.so.1" in result.stderr and "left untagged" in result.stderr
    failed = json.loads(next((stack.folder / "build/records").iterdir()).read_text())
    assert (failed["ok"], failed["tag"]) == (False, None) and tags(engine, name) == []

    # Had it passed before, it would lose its name, and still be there to look at.
    engine.client.api.tag(failed["digest"], name, stack.lock().target.name)
    assert json.loads(stack.run("image", "--tag", name, "--json").stdout) == failed
    assert tags(engine, name) == [] and engine.image(failed["digest"])


@pytest.mark.slow
def test_wrong_bytes_from_the_index_stop_the_build_and_are_not_kept(stack, engine):
    wheel = make_unique(stack)
    stack.lock()
    good = wheel.read_bytes()
    bad = stack.add_sglang(body="tampered = True").read_bytes()
    wheel.write_bytes(good)

    def tamper(handler):
        forever = {"Cache-Control": "max-age=365000000, immutable, public"}
        return handler.path.endswith(wheel.name) and handler.answer(200, bad, forever)

    stack.index.intercept = tamper
    result = stack.run("image")
    assert (result.exit_code, result.stdout) == (3, "")
    assert "and should be" in result.stderr and "sglang" in result.stderr
    stack.index.intercept = None
    assert (
        python(engine, stack.build(engine).digest, "import sglang; print('tampered' in dir(sglang))")
        == "False"
    )


@pytest.mark.slow
def test_a_stop_at_any_stage_names_nothing_and_the_next_run_finishes(stack, engine, name):
    wheel = make_unique(stack)
    stack.index.ranges = False
    reached, resume = threading.Event(), threading.Event()

    def stall_at(path, agent):
        def intercept(handler):
            if path in handler.path and handler.headers["User-Agent"].startswith(agent):
                reached.set()
                resume.wait(120)

        stack.index.intercept = intercept
        return lambda _: reached.wait(120)

    def said(start_of_line):
        stack.index.intercept = None
        return lambda process: any(line.startswith(start_of_line) for line in process.stderr)

    stages = [
        (lambda: stall_at(f"/{wheel.name}", "gpubake"), signal.SIGINT, 130),  # Before any run has cached it.
        (lambda: stall_at("/simple/torch", "gpubake"), signal.SIGINT, 130),
        (lambda: stall_at("/simple/torch", "gpubake"), signal.SIGKILL, -9),
        (lambda: said("Building sglang"), signal.SIGTERM, 143),
        (lambda: said("  layer-sglang: done"), signal.SIGKILL, -9),
        (lambda: said("Checking"), signal.SIGINT, 130),
        (lambda: said("Checking"), signal.SIGKILL, -9),
    ]
    for prepare, number, status in stages:
        reached.clear()
        resume.clear()
        arrived = prepare()
        with start(stack, "--tag", name) as process:
            assert arrived(process), process.stderr.read()
            process.send_signal(number)
            output, errors = process.communicate(timeout=60)
        resume.set()
        assert (process.returncode, output) == (status, "") and "Traceback" not in errors
        assert tags(engine, name) == [] and not (stack.folder / "build/records").exists()

    assert stack.run("image", "--tag", name).exit_code == 0
    assert len(tags(engine, name)) == 1 and stack.run("render", "--check").exit_code == 0


@pytest.mark.slow
def test_two_runs_at_once_in_a_new_folder_share_one_build(stack, engine, name):
    make_unique(stack)
    processes = [start(stack, "--tag", name) for _ in range(2)]
    (first, first_log), (second, second_log) = (process.communicate(timeout=300) for process in processes)
    assert first == second and first.startswith(f"{name}@"), first_log + second_log
    assert (first_log + second_log).count("Building sglang") == 1


def test_too_little_room_is_refused_before_the_build(stack, engine, monkeypatch):
    stack.build(engine)
    make_unique(stack)
    stack.lock(options=LockOptions(upgrade=("sglang",)))
    monkeypatch.setattr(Engine, "free_disk", lambda _: 10)
    monkeypatch.setattr(buildx, "_build", None)
    result = stack.run("image")
    assert result.exit_code == 3 and "GB is free" in result.stderr


@pytest.mark.slow
def test_a_disk_that_fills_during_the_build_is_named(stack, own_cache, monkeypatch):
    data = own_cache / "engine/data"
    data.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", data], check=True)
    try:
        monkeypatch.setattr(Engine, "free_disk", lambda _: None)
        result = stack.run("image")
    finally:
        subprocess.run(["umount", "--lazy", data], check=True)
    assert result.exit_code == 3 and "the disk is full" in result.stderr, result.stderr


@pytest.mark.slow
def test_a_damaged_cache_entry_or_a_removed_image_only_costs_a_build(stack, engine):
    make_unique(stack)
    first = stack.build(engine)
    stack.index.requests.clear()
    for path in build._BUILDS.folder.glob("*"):
        if first.digest.encode() in path.read_bytes():
            path.write_text('{"digest": ')
    assert stack.build(engine).digest == first.digest
    assert not [path for path in stack.index.requests if "sglang" in path]
    assert engine.remove_image(first.digest)
    assert stack.build(engine).digest == first.digest and engine.image(first.digest)


@pytest.mark.slow
def test_an_image_whose_server_does_not_start_gets_no_name(stack):
    stack.add_sglang(body="import sys; assert '--model-path' not in sys.argv, 'no backend'")
    result = stack.run("image", "--gpu", "none", "--json")
    record = json.loads(result.stdout)
    assert (result.exit_code, record["tag"]) == (1, None)
    assert [name for name, outcome in record["checks"].items() if outcome == "error"] == ["serve"]
    assert "AssertionError: no backend" in record["findings"][0]["message"]
