"""From each kind of image to a container, and back."""

import gzip
import json
import subprocess

import pytest

from builder.checks.check import check
from builder.checks.options import CheckOptions
from builder.errors import EngineError
from builder.inventory.opening import open_subject
from builder.spec.project import Project
from tests.helpers.cli import gpubake
from tests.helpers.programs import program
from tests.helpers.stack import with_orphaned_runtime
from tests.helpers.subjects import (
    image,
    layout_files,
    own_results,  # noqa: F401
    runtime,
    saved_files,
    tar_of,
)

pytestmark = pytest.mark.engine

NAME = "localhost/gpubake-test/borrowed:1"


@pytest.mark.parametrize("kind", ["layout", "OCI archive", "docker save", "registry"])
@pytest.mark.slow
def test_an_image_is_brought_into_the_engine_without_its_tags_and_removed(tmp_path, engine, request, kind):
    files = {"/marker": str(tmp_path)}
    subject = image(tmp_path, files, name=NAME, packer="zstd")
    if kind == "registry":
        remote = f"{request.getfixturevalue('registry').host}/borrowed:1"
        subprocess.run([program("crane"), "push", subject, remote], check=True)
        subject = remote
    elif kind != "layout":
        subject = tmp_path / "image.tar"
        content = layout_files(files, name=NAME) if kind == "OCI archive" else saved_files(files, tags=[NAME])
        subject.write_bytes(tar_of(content))
    with open_subject(str(subject), engine=engine) as opened, opened.image.runnable(engine) as reference:
        assert engine.image(NAME) is None
        with open_subject(reference, engine=engine) as local:
            assert local.tree.node("/marker").size == len(files["/marker"])
    assert engine.image(reference) is None


def test_without_an_engine_the_live_checks_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.delenv("GPUBAKE_ENGINE", raising=False)
    result = gpubake("check", image(tmp_path, runtime(13)), "--json", "--only", "cudart,imports")
    assert json.loads(result.stdout)["checks"] == {"cudart": "passed", "imports": "skipped"}
    assert (result.exit_code, "no Docker engine runs" in result.stdout) == (0, True)


def test_a_gate_fails_where_it_cannot_run(tmp_path, engine):
    (tmp_path / "image.tgz").write_bytes(gzip.compress(tar_of(saved_files(runtime(13)))))
    with pytest.raises(EngineError, match="decompress it first"):
        check(Project(tmp_path).spec, str(tmp_path / "image.tgz"), engine=engine)


@pytest.mark.slow
def test_a_built_image_passes_and_one_cause_is_one_finding(sample, engine):
    stack, built = sample.stack, sample.image
    first, second = (
        check(stack.project.spec, built, CheckOptions(depth="quick"), engine=engine) for _ in range(2)
    )
    assert (first.ok, first.cached, first.left, second.cached) == (
        True,
        False,
        ("jit", "user", "serve"),
        True,
    )
    assert (second.findings, second.result("user")) == (first.findings, "skipped")
    with open_subject(built, engine=engine) as subject:
        assert subject.untouched_lock() == sample.lock
    broken = with_orphaned_runtime(engine, stack, built)
    with open_subject(broken, engine=engine) as subject:
        assert subject.untouched_lock() is None
    [error] = check(
        stack.project.spec, broken, CheckOptions(only=["cudart", "rules"]), engine=engine
    ).findings
    assert (error.check, error.packages) == ("cudart", ("nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12"))
