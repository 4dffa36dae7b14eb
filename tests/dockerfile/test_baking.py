"""A cache that the real ninja filled, staged as a layer and copied back by the start-up hook."""

import os
import shutil
import subprocess
import time

import ninja
import pytest

from builder.dockerfile import bake_tool, cache_hook

BUILD = """\
rule compile
  command = gcc -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
build a.o: compile a.c
build b.o: compile b.c
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELS", str(tmp_path / "mount/kernels"))
    (tmp_path / "own.h").write_text("#include <stdio.h>\n")
    os.utime(tmp_path / "own.h", (time.time() - 60,) * 2)
    return tmp_path / "mount/kernels"


def run_ninja(cache, *targets):
    command = [f"{ninja.BIN_DIR}/ninja", "-C", cache, *targets]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def bake(cache, out, monkeypatch, order):
    """The staged files. The cache is left empty."""
    cache.mkdir(parents=True, exist_ok=True)
    (cache / "build.ninja").write_text(BUILD)
    (cache / "build.lock").touch()
    for name in order:
        (cache / f"{name}.c").write_text(f'#include "{cache.parents[1]}/own.h"\nint {name};\n')
        run_ninja(cache, f"{name}.o")
    monkeypatch.setattr(bake_tool, "OUT", out)
    bake_tool.stage(["KERNELS"], out)
    shutil.rmtree(cache)
    return {path.relative_to(out): path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_two_bakes_give_the_same_bytes(cache, tmp_path, monkeypatch):
    first = bake(cache, tmp_path / "first", monkeypatch, "ab")
    assert first == bake(cache, tmp_path / "second", monkeypatch, "ba")
    assert {".ninja_deps", ".ninja_log", "a.o"} <= {path.name for path in first}
    assert "build.lock" not in {path.name for path in first}


def test_ninja_keeps_what_was_baked_until_a_header_changes(cache, tmp_path, monkeypatch):
    bake(cache, tmp_path / "out", monkeypatch, "ab")
    assert (tmp_path / "out/KERNELS/a.o").stat().st_mtime == 0
    cache_hook.prepare(
        str(cache.parent), disposable="KERNELS", precious="", share=True, baked=f"{tmp_path}/out"
    )
    assert "no work to do" in run_ninja(cache)
    (tmp_path / "own.h").touch()
    assert "[2/2]" in run_ninja(cache)
