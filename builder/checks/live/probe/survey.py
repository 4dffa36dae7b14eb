"""What a process can see without importing the stack: its Python, its scripts and its CUDA runtimes."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from . import Observations

_CUDART_VERSIONS = ("10.1", "10.2", "11.0", *map(str, range(12, 20)))


def survey() -> Observations:
    yield "prefix", os.path.realpath(sys.prefix)
    yield "python on path", shutil.which("python3")
    yield "orphaned scripts", _orphaned_scripts()
    yield "in wheels", {"files": _runtimes_in_wheels()}
    runtimes = loadable_runtimes()
    yield "loadable", runtimes
    yield "needs library path", [soname for soname in runtimes if _needs_library_path(soname)]


def read_back(paths: list[str]) -> Observations:
    for path in paths:
        yield path, Path(path).read_text() if os.access(path, os.R_OK) else None


def _orphaned_scripts() -> dict[str, dict[str, list[str]]]:
    """Returns the scripts whose interpreter does not exist, by that interpreter's path."""
    found: dict[str, dict[str, list[str]]] = {}
    for script in sorted(Path(sysconfig.get_path("scripts")).glob("*")):
        if script.is_file() and os.access(script, os.R_OK):
            with script.open("rb") as stream:
                start = stream.read(1024).decode(errors="replace")
            # Installers put a long path on a second line, behind /bin/sh.
            wants = re.match(r"""#! ?(?:/bin/sh\n'''exec' ["']?)?(/[^\s"']*/python[\d.]*)["'\s]""", start)
            if wants and not os.access(wants[1], os.X_OK):
                found.setdefault(wants[1], {"files": []})["files"].append(str(script))
    return found


def mapped_runtimes() -> list[str]:
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = {line[line.index("/") :] for line in lines if "/libcudart" in line}
    return sorted(path for path in paths if Path(path).name.startswith("libcudart"))


def loadable_runtimes() -> dict[str, dict[str, str]]:
    """Loads each libcudart that the loader finds by name, and returns its file by soname."""
    found = {}
    for soname in (f"libcudart.so.{version}" for version in _CUDART_VERSIONS):
        with contextlib.suppress(OSError):
            # A link_map starts with the load address, and then the file's name.
            link_map = ctypes.cast(ctypes.CDLL(soname)._handle, ctypes.POINTER(ctypes.c_char_p))
            found[soname] = {"file": os.path.realpath(os.fsdecode(link_map[1]))}
    return found


def _needs_library_path(soname: str) -> bool:
    """Returns whether Python starts without LD_LIBRARY_PATH, and then cannot load this library."""
    env = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    command = [sys.executable, "-S", "-c", f"import ctypes; print('started'); ctypes.CDLL({soname!r})"]
    result = subprocess.run(command, env=env, capture_output=True)
    return bool(result.stdout and result.returncode)


def _runtimes_in_wheels() -> list[str]:
    """Returns the runtimes in NVIDIA's wheels, where torch and cuda-pathfinder look for them."""
    found = (path for folder in sys.path for path in Path(folder).glob("nvidia/*/lib/libcudart.so.*"))
    return sorted({os.path.realpath(path) for path in found})
