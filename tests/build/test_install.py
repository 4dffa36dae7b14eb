"""`gpubake install`, with the small stack and no engine."""

import base64
import csv
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import uv

from builder.spec.target import host_arch
from tests.helpers.stack import cudart, platform_tag
from tests.helpers.trees import BACKEND, Tree, make_sdist, pyproject
from tests.helpers.wheels import make_wheel

SITE = "lib/python3.11/site-packages"


@pytest.fixture
def stack(unbuilt_stack, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUBAKE_ENGINE", "system")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    return unbuilt_stack


@pytest.fixture
def venv(tmp_path):
    return tmp_path / "venv"


def install(stack, venv, *flags, status=0):
    result = stack.run("install", venv, "--gpu", "none", "--json", *flags)
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout) if result.stdout else result.stderr


def shell(script, **env):
    done = subprocess.run(
        ["bash", "-euc", script], env={"PATH": os.defpath, "HOME": "/home/ci", **env}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def variables(venv, **env):
    return json.loads(
        shell(f"{venv}/bin/python -c 'import json, os; print(json.dumps({{**os.environ}}))'", **env)
    )


def contents(venv):
    def described(path):
        return str(path.readlink()) if path.is_symlink() else path.is_dir() or path.read_bytes()

    return {path: described(path) for path in venv.rglob("*") if "gpubake_variables.cpython" not in path.name}


def uv_install(venv, wheel):
    command = [uv.find_uv_bin(), "pip", "install", "--quiet", "--no-cache", "--no-config", "--offline"]
    subprocess.run([*command, "--no-deps", "--reinstall", "--python", venv, wheel], check=True)


def test_a_new_venv_runs_the_stack_and_has_true_records(stack, venv):
    result = install(stack, venv)
    assert "torch-2.14.1" in result["installed"] and result["checks"]["linkage"] == "passed"
    shell(f". {venv}/bin/activate; sglang; python -c 'import mooncake.engine'")
    assert (venv / SITE / "nvidia/cu13/lib64/libcudart.so").resolve().name == "libcudart.so.13"
    assert (venv / SITE / "nvidia/cu13/lib64/stubs/libcuda.so").is_file()
    assert (venv / SITE / "tinydep/__pycache__/__init__.cpython-311.pyc").is_file()
    rows = [row for record in (venv / SITE).glob("*/RECORD") for row in csv.reader(record.open()) if row[1]]
    assert "../../../bin/sglang" in [row[0] for row in rows]
    for path, digest, size in rows:
        data = (venv / SITE / path).read_bytes()
        found = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        assert (digest, size) == (f"sha256={found}", str(len(data)))


def test_variables_reach_python_and_an_activated_shell(stack, venv):
    install(stack, venv)
    toolkit, runner = f"{venv}/{SITE}/nvidia/cu13", {"CUDA_HOME": "/usr/local/cuda-12", "HF_HOME": "/models"}
    found = variables(venv, **runner)
    assert found["CUDA_HOME"] == toolkit and found["PATH"].startswith(f"{venv}/bin:{toolkit}/bin:")
    assert found["LIBRARY_PATH"].startswith(f"{toolkit}/lib64/stubs:") and found["HOME"] == "/home/ci"
    assert found["SGLANG_CACHE_DIR"] == "/home/ci/.cache/sglang" and found["HF_HOME"] == "/models"

    show = "printenv CUDA_HOME SGLANG_CACHE_DIR PATH || true"
    lines = shell(f". {venv}/bin/activate; . {venv}/bin/activate; {show}; deactivate; {show}", **runner)
    active = [found[name] for name in ("CUDA_HOME", "SGLANG_CACHE_DIR", "PATH")]
    assert lines.splitlines() == [*active, "/usr/local/cuda-12", os.defpath]


def test_an_update_touches_only_what_changed_and_moves_only_its_caches(stack, venv):
    install(stack, venv)
    header, before = venv / SITE / "nvidia/cu13/include/cuda.h", variables(venv)
    changed = header.stat().st_ctime_ns
    assert install(stack, venv)["installed"] == []

    stack.index.add("tinydep", "1.1", files={"renamed.py": ""})
    result = install(stack, venv, "--require", "tinydep==1.1")
    assert (result["removed"], result["installed"]) == (["tinydep-1.0"], ["tinydep-1.1"])
    assert not (venv / SITE / "tinydep").exists()
    assert header.stat().st_ctime_ns == changed and variables(venv) == before

    files = {
        str(p.relative_to(venv / SITE)): p.read_bytes() for p in (venv / SITE).glob("torch/**/*.[ps][yo]")
    }
    torch = make_wheel(venv.parent / "pr", "torch", "2.14.1", files=files, tag=platform_tag(host_arch()))
    assert "torch-2.14.1" in install(stack, venv, "--wheel", torch)["installed"]
    stale = {"TORCH_EXTENSIONS_DIR": before["TORCH_EXTENSIONS_DIR"]}  # As in a shell that is still active.
    moved = variables(venv, **stale)["TORCH_EXTENSIONS_DIR"]
    assert moved == variables(venv)["TORCH_EXTENSIONS_DIR"] != before["TORCH_EXTENSIONS_DIR"]


def test_a_supplied_wheel_is_not_swapped_for_the_published_one(stack, venv, tmp_path):
    supplied = make_wheel(tmp_path / "pr", "tinydep", "1.0", files={"tinydep/__init__.py": "pr = 1\n"})
    module = venv / SITE / "tinydep/__init__.py"
    install(stack, venv)
    for _ in range(2):
        assert install(stack, venv, "--wheel", supplied)["installed"] == ["tinydep-1.0"]
        assert module.read_text() == "pr = 1\n"
        uv_install(venv, next(stack.index.folder.glob("tinydep-1.0*")))
        assert "pr" not in module.read_text()


@pytest.mark.slow
def test_a_checkout_a_commit_and_an_sdist_are_built_here_and_only_once(stack, tmp_path, caplog):
    stack.index.add("backend", "1", files={"backend.py": BACKEND})
    make_sdist(stack.index.folder, "packed", "1")
    remote = Tree(tmp_path / "remote", {"pyproject.toml": pyproject("remote"), "remote/__init__.py": ""})
    stack.require("packed", f"remote @ {remote.url}@{remote.commit()}")
    tree = Tree(
        tmp_path / "checkout", {"pyproject.toml": pyproject("tinydep"), "tinydep/__init__.py": "n = 1"}
    )
    tree.commit()
    venv = tree.root / "venv"
    code = f"{venv}/bin/python -c 'import packed, remote, tinydep; print(tinydep.n)'"
    install(stack, venv, "--source", tree.root)
    assert shell(code) == "1" and not (venv / SITE / "backend.py").exists()
    assert install(stack, venv, "--source", tree.root)["installed"] == []

    tree.write({"tinydep/__init__.py": "n = 2"})
    assert install(stack, venv, "--source", tree.root)["installed"] == ["tinydep-1"]
    assert shell(code) == "2" and caplog.text.count("from source, on this machine") == 4

    tree.write({"pyproject.toml": pyproject("tinydep").replace('backend = "backend"', 'backend = "absent"')})
    assert "No module named 'absent'" in install(stack, venv, "--source", tree.root, status=2)
    assert shell(code) == "2"


def test_what_another_tool_installed_goes_and_what_it_overwrote_comes_back(stack, venv, tmp_path):
    subprocess.run([uv.find_uv_bin(), "venv", "--quiet", "--python", sys.executable, venv], check=True)
    install(stack, venv)
    clean = contents(venv)
    files = {"nvidia/cuda_runtime/lib/libcudart.so.12": cudart(host_arch(), 12090), "tinydep/__init__.py": ""}
    uv_install(venv, make_wheel(tmp_path / "old", "leftover", "1", files=files, scripts={"left": "a:b"}))
    result = install(stack, venv)
    assert (result["removed"], result["installed"]) == (["leftover-1", "tinydep-1.0"], ["tinydep-1.0"])
    assert {path: each for path, each in contents(venv).items() if path.name != ".lock"} == clean
    assert shell(f". {venv}/bin/activate; deactivate; echo ${{CUDA_HOME-unset}}") == "unset"


def test_venvs_share_a_large_file_until_one_edits_it(stack, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "cache"))
    stack.index.add("tinydep", "1.0", files={"tinydep/weights": bytes(3 * 2**20), "tinydep/__init__.py": ""})
    first, second = (tmp_path / name / SITE / "tinydep" for name in ("first", "second"))
    install(stack, tmp_path / "first")
    install(stack, tmp_path / "second")
    assert (first / "weights").samefile(second / "weights")
    assert not (first / "__init__.py").samefile(second / "__init__.py")
    (first / "weights").write_bytes(b"edited")
    assert install(stack, tmp_path / "second")["installed"] == ["tinydep-1.0"]
    assert (second / "weights").read_bytes() == bytes(3 * 2**20)


def test_a_record_cannot_remove_a_file_outside_the_venv(stack, venv, tmp_path):
    install(stack, venv)
    (outside := tmp_path / "mine").mkdir()
    (outside / "notes").write_text("mine")
    (venv / SITE / "linked").symlink_to(outside)
    (info := venv / SITE / "odd-1.dist-info").mkdir()
    (info / "RECORD").write_text(f"{outside}/notes,,\n../../../../mine/notes,,\nlinked/notes,,\n")
    assert install(stack, venv)["removed"] == ["odd-1"]
    assert (outside / "notes").read_text() == "mine"


def test_a_library_that_no_package_owns_fails_the_checks(stack, venv):
    install(stack, venv)
    (stray := venv / SITE / "nvidia/cuda_runtime/lib/libcudart.so.12").parent.mkdir(parents=True)
    stray.write_bytes(cudart(host_arch(), 12090))
    assert install(stack, venv, status=1)["checks"]["cudart"] == "error"


def test_only_a_venv_or_an_empty_folder_is_taken(stack, tmp_path):
    (notes := tmp_path / "theirs/notes").parent.mkdir()
    notes.write_text("mine")
    for path in (notes, notes.parent):
        assert "is not a venv" in install(stack, path, status=2)
    assert list(notes.parent.iterdir()) == [notes]
    assert "the venv that gpubake runs in" in install(stack, Path(sys.prefix), status=2)
    assert "a space or a colon" in install(stack, tmp_path / "a b", status=2)
    other = "arm64" if host_arch() == "amd64" else "amd64"
    assert "cannot run on this machine" in install(stack, tmp_path / "new", "--arch", other, status=2)


_KILLED = """\
import os, sys
from builder.cli.main import main
left = int(sys.argv.pop(1))
def count(event, arguments):
    global left
    writes = event in ("os.remove", "os.rename", "os.rmdir", "os.symlink", "os.utime", "os.mkdir")
    if writes and (isinstance(arguments[0], int) or sys.argv[4] in str(arguments)) and not (left := left - 1):
        os.kill(os.getpid(), 9)
sys.addaudithook(count)
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("updating", [False, True])
def test_a_second_run_repairs_a_killed_one(stack, venv, tmp_path, updating):
    install(stack, venv)
    whole = contents(venv)
    other = make_wheel(tmp_path / "pr", "tinydep", "2", files={"other/deep/a.py": "", "other/b.py": ""})
    for writes in (2, 7, 13, 22, 31) if updating else (1, 9, 30, 55):
        install(stack, venv, "--wheel", other) if updating else shutil.rmtree(venv)
        arguments = [str(writes), "-C", stack.folder, "install", venv, "--gpu", "none"]
        assert subprocess.run([sys.executable, "-c", _KILLED, *arguments]).returncode == -signal.SIGKILL
        install(stack, venv)
        assert contents(venv) == whole
