"""What ships in constraints/, checked with no network."""

import ast
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest

from builder.index.facts import FactStore
from builder.spec.init import schema_files
from builder.spec.lock import read_lock
from builder.spec.project import Project
from tests.helpers.cli import gpubake

ROOT = Path(__file__).parents[2]
CONSTRAINTS = ROOT / "constraints"


def test_the_committed_locks_are_fresh_and_are_the_matrix():
    result = gpubake("-C", ROOT, "lock", "--all", "--check", "--json")
    assert result.exit_code == 0, result.stderr
    answer = json.loads(result.stdout)
    assert answer["warnings"] == []
    assert {Path(lock["path"]) for lock in answer["locks"]} == set(CONSTRAINTS.glob("locks/*"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "v0.5.22-cu130-amd64",
            "torch==2.14.1 flashinfer-python==0.7.1 sglang-kernel==0.4.9 sgl-deep-gemm==0.2.2",
        ),
        ("v0.5.22-cu130-amd64", "mooncake-transfer-engine-cuda13==0.3.13.post1"),
        ("v0.5.22-cu130-arm64", "mooncake-transfer-engine-cuda13==0.3.13.post1"),
        ("v0.5.22-cu130-gb200-arm64", "mooncake-transfer-engine==0.3.7.post2"),
        ("v0.5.23-cu130-amd64", "torch==2.14.1 flashinfer-python==0.7.2 sglang-kernel==0.4.10"),
        ("v0.5.21-cu130-amd64", "torch==2.13.0 flashinfer-python==0.6.18 sglang-kernel==0.4.7"),
        ("v0.5.21-cu130-amd64", "sgl-deep-ep==0.1.2 nvidia-nccl-cu13==2.30.7"),
        ("v0.5.7-cu128-amd64", "mooncake-transfer-engine==0.3.8 nvidia-cudnn-cu12==9.16.0.29"),
    ],
)
def test_the_gpu_stack_of_each_release(name, expected):
    lock = read_lock(CONSTRAINTS / "locks" / f"{name}.toml")
    assert set(expected.split()) <= {f"{package.name}=={package.version}" for package in lock.packages}


@pytest.mark.parametrize("path", sorted(CONSTRAINTS.glob("locks/*")), ids=lambda path: path.stem)
def test_a_lock_has_one_cuda_major_and_its_facts_ship(path, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_INDEX_CACHE_DIR", str(tmp_path))
    lock, store = read_lock(path), FactStore([CONSTRAINTS])
    foreign = {p.name for p in lock.packages if p.cuda not in (None, lock.target.cuda_major)}
    rules = Project(ROOT, lock.target.stack).spec.rules_for(lock.target)
    renamed = {r.private_runtime.package for r in rules if r.private_runtime and not r.private_runtime.donor}
    assert foreign - renamed == {runtime.package for runtime in lock.private_runtimes}
    assert [p.name for p in lock.packages if not store.get(p.sha256)] == []


@pytest.mark.parametrize(("name", "text"), schema_files().items(), ids=list(schema_files()))
def test_the_schemas_are_current_and_accept_the_shipped_files(name, text):
    assert (CONSTRAINTS / name).read_text() == text, "run `gpubake init --schema`"
    validator = jsonschema.Draft202012Validator(json.loads(text))
    for path in {*CONSTRAINTS.rglob("*.toml")} - {*CONSTRAINTS.glob("locks/*")}:
        if (path.parent.name == "releases") == name.startswith("releases/"):
            validator.validate(tomllib.loads(path.read_text()))
    assert not validator.is_valid({"rules": [{"id": "x", "reason": "y", "pinn": "z"}]})


def test_every_shipped_program_is_python():
    for smoke in (project.spec.smoke for project in Project(ROOT).each_stack()):
        for programs in (smoke.kernels, smoke.baked, smoke.launches):
            for name, code in smoke.program_files(programs).items():
                assert ast.parse(code, name).body
        ast.parse(smoke.serve.cpu.launcher or "")


def test_with_no_constraints_the_packaged_locks_are_read_in_place(tmp_path):
    assert gpubake("-C", tmp_path, "lock", "--arch", "arm64", "--offline").exit_code == 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("options", [[], ["--full"]])
def test_init_starts_a_project_and_overwrites_nothing(tmp_path, options):
    assert gpubake("-C", tmp_path, "init", "new", *options).exit_code == 0
    assert gpubake("-C", tmp_path / "new", "lock", "--all", "--check").exit_code == 0
    assert "exists already" in gpubake("-C", tmp_path / "new", "init").stderr


@pytest.mark.parametrize("arguments", [["--help"], ["lock", "--check"]])
def test_quick_commands_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "builder", *arguments]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    heavy = {"docker", "testcontainers", "requests", "resolvelib"}
    assert "click" in imported
    assert imported & heavy == set()
