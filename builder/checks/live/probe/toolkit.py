"""Compiling kernels, with no GPU."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import io
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from . import Observations

# What gcc, nvcc, ptxas and ld print. Python's wrappers bury it in the middle of long tracebacks.
_DIAGNOSTIC = re.compile(r"(?:(?<=[:)\d] )(?:fatal )?error ?:|cannot find -l|undefined reference).*")
_FRAME = re.compile(r'^  File ".*\n    .*', re.M)
# Runs a script. It skips the interpreter's teardown, which takes seconds once the stack is imported.
_QUICKLY = """\
import os, runpy, sys
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
sys.stdout.flush()
os._exit(0)
"""


def cuda_home() -> str:
    """The toolkit's folder, found as torch's extension builder finds it."""
    on_path = shutil.which("nvcc")
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return named or (str(Path(on_path).parent.parent) if on_path else "/usr/local/cuda")


def compile_and_link(
    source: str, code: str, libraries: list[str], tools: list[str], inspectors: list[list[str]], keep: str
) -> Observations:
    """Compiles, links and loads a kernel with nvcc. Yields each step's result, up to the first that fails."""
    home = cuda_home()
    search = os.pathsep.join([f"{home}/bin", os.environ.get("PATH", ""), sysconfig.get_path("scripts")])

    def run_tool(name: str, *arguments: str) -> dict[str, Any]:
        return _run([shutil.which(name, path=search) or name, *arguments])

    yield "home", home
    yield "tools", {name: run_tool(name, "--version") for name in tools}
    header = Path(sysconfig.get_path("include"), "Python.h")
    yield "python header", None if header.exists() else str(header)

    work = Path(tempfile.mkdtemp())
    (work / "kernel.cu").write_text(source)
    nvcc, compiled, linked = f"{home}/bin/nvcc", str(work / "kernel.o"), str(work / "kernel.so")
    options = [f"-gencode=arch=compute_{code},code=sm_{code}", "-std=c++17", "-Xcompiler=-fPIC"]
    link = [os.environ.get("CXX", "g++"), "-shared", compiled, f"-L{home}/lib64", "-Wl,--no-undefined"]
    steps = {
        "nvcc": [nvcc, "--version"],
        "compile": [nvcc, *options, "-c", f"{work}/kernel.cu", "-o", compiled],
        "link": [*link, *(f"-l{name}" for name in libraries), "-o", linked],
    }
    for step, command in steps.items():
        outcome = _run(command)
        yield step, outcome
        if outcome["status"]:
            return
    yield "inspectors", [run_tool(*command, compiled) for command in inspectors]
    yield from load(linked)
    try:
        Path(keep).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(linked, keep)
    except OSError:
        return  # The `caches` check reports a mount that cannot be written.
    yield "artefact", _fingerprint(keep)


def load(library: str) -> Observations:
    """Calls into each linked library, and yields the name of the first that does not work."""
    try:
        function = ctypes.CDLL(library).first_failure
    except OSError as error:
        yield "load", {"status": 1, "output": str(error)}
        return
    function.restype = ctypes.c_char_p
    failed = function()
    yield "load", {"status": 1 if failed else 0, "output": "", "use": failed and failed.decode()}


def reload(library: str) -> Observations:
    yield "artefact", _fingerprint(library)
    yield from load(library)


def program(path: str, sm: int) -> Observations:
    command = [sys.executable, "-c", _QUICKLY, path, str(sm)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    diagnostic = _DIAGNOSTIC.search(_FRAME.sub("", done.stdout + done.stderr))
    said = {"output": done.stderr[-4000:], "diagnostic": diagnostic and diagnostic[0][:300]}
    yield "run", {"status": done.returncode, **said}
    yield "artefact", _fingerprint(done.stdout.strip().rpartition("\n")[2])


def programs_in_turn(programs: dict[str, dict[str, Any]]) -> Observations:
    """Runs programs in this process, up to the first that fails. Yields for each what `program` would."""
    for name, each in programs.items():
        sys.argv[:] = each["path"], str(each["sm"])
        sys.path.insert(0, str(Path(each["path"]).parent))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(each["path"], run_name="__main__")
        artefact = _fingerprint(printed.getvalue().strip().rpartition("\n")[2])
        yield name, {"run": {"status": 0, "output": "", "diagnostic": None}, "artefact": artefact}


def without_compiling(path: str, sm: int, mount: str) -> Observations:
    """Runs a program as `program` does, and lists the machine code that it added to the mount."""

    def compiled() -> set[tuple[str, int]]:
        found = (Path(folder, name) for folder, _, names in os.walk(mount) for name in names)
        return {(str(each), each.stat().st_mtime_ns) for each in found if each.suffix in (".so", ".cubin")}

    before = compiled()
    yield from program(path, sm)
    yield "compiled", sorted(name for name, _ in compiled() - before)


def _run(command: list[str]) -> dict[str, Any]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return {"status": 127, "output": f"{command[0]}: {error.strerror}", "file": None}
    return {"status": done.returncode, "output": (done.stdout + done.stderr)[:4000], "file": command[0]}


def _fingerprint(name: str) -> dict[str, Any] | None:
    """Returns a file's path, hash and time, which change if it is written again. None if there is no file."""
    if not os.path.isfile(name):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
        return None
    path = Path(name).resolve()
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return {"path": str(path), "sha256": digest, "written": path.stat().st_mtime_ns}
