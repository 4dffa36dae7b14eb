"""The libraries and headers that the stack's run-time sources name, and which of them the image lacks."""

from __future__ import annotations

import fnmatch
import functools
import os
import re
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from . import Observations
from .runner import records
from .toolkit import cuda_home

_C = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inl", ".jinja")
_DIRECTIVE = re.compile(rb"\n[ \t]*#[ \t]*(if|ifdef|ifndef|endif|define|include)\b[ \t]*(\S*)")
_INCLUDE = re.compile(rb"include[ \t]*<")
_COMMENT = re.compile(rb"/\*.*?\*/", re.S)
_LINKER_FLAG = re.compile(rb"""["']-l(?!ineinfo)([A-Za-z][\w+]*)["']""")  # nvcc's -lineinfo is no library.


def unresolved(packages: list[str], unused: list[str], provided: list[str]) -> Observations:
    """Yields "read", the counts, and then each missing -lNAME or <HEADER> with the files that name it."""
    installed = records()
    is_unused, is_provided = (
        re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)").match for globs in (unused, provided)
    )
    needs: dict[str, list[str]] = {}
    files = [
        site / name
        for package, (site, names) in installed.items()
        if package in packages
        for name in names
        if name.endswith((".py", *_C)) and not is_unused(name)
    ]
    for path in filter(Path.is_file, files):
        for need in _needs(path.read_bytes(), python=path.suffix == ".py"):
            needs.setdefault(need, []).append(str(path))
    yield "read", {"sources": len(files), "needs": len(needs)}

    # A build names the folders of its own and other wheels, so a file anywhere in one can be found.
    in_wheels: dict[str, list[str]] = {}
    for name in (each for _, listed in installed.values() for each in listed):
        in_wheels.setdefault(name.rpartition("/")[2], []).append(f"/{name}")
    for need, users in sorted(needs.items()):
        library = need.startswith("-l")
        names = [f"lib{need[2:]}.so", f"lib{need[2:]}.a"] if library else [need[1:-1]]
        shipped = (path.endswith(f"/{n}") for n in names for path in in_wheels.get(n.rpartition("/")[2], ()))
        if is_provided(need) or any(shipped):
            continue
        if not (_links(need) if library else any(Path(folder, names[0]).is_file() for folder in _includes())):
            yield need, {"files": sorted(set(users))[:5]}


def _needs(text: bytes, *, python: bool) -> Iterator[str]:
    """Yields each -lNAME and <HEADER>, less any under an #if, which may be for another platform."""
    if python and (b'"-l' in text or b"'-l" in text):  # Far quicker than the pattern.
        yield from (f"-l{name.decode()}" for name in _LINKER_FLAG.findall(text))
    if not _INCLUDE.search(text):
        return
    directives = _DIRECTIVE.findall(b"\n" + (text if python else _COMMENT.sub(b"", text)))
    conditions: list[bool] = []
    for (word, operand), following in zip(directives, [*directives[1:], None]):  # noqa: B905 - Python 3.8
        if word.startswith(b"if"):
            conditions.append(word != b"ifndef" or following != (b"define", operand))
        elif word == b"endif":
            del conditions[-1:]
        elif word == b"include" and not any(conditions) and (header := re.match(rb"<[\w./+-]+>", operand)):
            yield header[0].decode()


@functools.lru_cache
def _includes() -> list[str]:
    command = [os.environ.get("CXX", "g++"), "-xc++", "-E", "-v", "-"]
    said = subprocess.run(command, input="", capture_output=True, text=True).stderr
    own = re.findall(r"^ (/\S+)$", said, re.M)
    return [*own, f"{cuda_home()}/include", f"{cuda_home()}/include/cccl", sysconfig.get_path("include")]


def _links(flag: str) -> bool:
    command = [os.environ.get("CXX", "g++"), "-shared", f"-L{cuda_home()}/lib64", flag, "-o", os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0
