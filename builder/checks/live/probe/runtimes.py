"""Which CUDA runtimes a process has, and could get."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

_VERSIONS = ("10.1", "10.2", "11.0", *map(str, range(12, 20)))


def mapped() -> list[str]:
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = {line[line.index("/") :] for line in lines if "/libcudart" in line}
    return sorted(path for path in paths if Path(path).name.startswith("libcudart"))


def loadable() -> dict[str, dict[str, str]]:
    """Loads each libcudart that the loader finds by name, and returns its file by soname."""
    found = {}
    for soname in (f"libcudart.so.{version}" for version in _VERSIONS):
        with contextlib.suppress(OSError):
            # A link_map starts with the load address, and then the file's name.
            link_map = ctypes.cast(ctypes.CDLL(soname)._handle, ctypes.POINTER(ctypes.c_char_p))
            found[soname] = {"file": os.path.realpath(os.fsdecode(link_map[1]))}
    return found


def needs_library_path(soname: str) -> bool:
    """Returns whether Python starts without LD_LIBRARY_PATH, and then cannot load this library."""
    env = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    command = [sys.executable, "-S", "-c", f"import ctypes; print('started'); ctypes.CDLL({soname!r})"]
    result = subprocess.run(command, env=env, capture_output=True)
    return bool(result.stdout and result.returncode)


def in_wheels() -> list[str]:
    """Returns the runtimes in NVIDIA's wheels, where torch and cuda-pathfinder look for them."""
    found = (path for folder in sys.path for path in Path(folder).glob("nvidia/*/lib/libcudart.so.*"))
    return sorted({os.path.realpath(path) for path in found})
