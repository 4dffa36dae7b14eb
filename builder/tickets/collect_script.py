"""Describes this Python environment for a support ticket. It changes nothing and sends nothing.

Run it with the Python that runs the server, and attach what it prints:

    python collect.py > environment.json
    docker exec -i CONTAINER python - < collect.py > environment.json

It needs Python 3.8 or later and nothing else. It leaves out home folders, and the value of every variable
that is not known to be harmless.
"""

from __future__ import annotations

import csv
import hashlib
import json
import mmap
import os
import platform
import re
import struct
import subprocess
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from builder.inventory.harmless import shareable_variables, without_home

MARK = "gpubake-collect"
FORMAT = 1
PREFIXES = ("CUDA_", "NVIDIA_", "NCCL_", "TORCH", "TRITON_", "LD_", "PATH", "PYTHONPATH")
CHECKSUM_DIGITS = 2
"""Of a hidden value's hash. They show that two values differ, and are too few to confirm a guess."""
PUBLIC_HOSTS = ("github.com", "huggingface.co", "files.pythonhosted.org", "download.pytorch.org")


def shareable_url(url: str) -> str:
    """A URL's host and wheel name. The rest of a path may hold a token, unless it is known to be public."""
    url = public_url(url)
    parts = re.fullmatch(r"(?s)(.*?://)([^/]*)(.*?)(/[\w.+%!-]+\.whl)?", url)
    if not parts or parts[1].endswith("file://") or "git+" in parts[1] or parts[2] in PUBLIC_HOSTS:
        return url
    return parts[1] + parts[2] + ("/***" if parts[3] else "") + (parts[4] or "")


def public_url(text: str) -> str:
    """A URL or path without its user, password, query and home folder."""
    # A password may hold any character, so after USER: all goes up to the last @. A HOST:PORT/ stays.
    text = re.sub(r"(?s)(?<=://)(?:(?!(?:localhost|[\w.-]+\.\w+):\d+/)[^/:]*:.*|[^/\s]*)@", "", text[:4000])
    text = re.sub(r"\?[^#\s]*", "", text) if "://" in text else text
    return without_home(text)


def fingerprint(hashes: Iterable[tuple[str, str]]) -> str:
    """A digest of a RECORD's paths and hashes, without the rows that an installer adds or moves."""
    moved = re.compile(r"^\.\./|^[^/]*\.(dist-info|data)/|\.pyc$")
    placed = ((re.sub(r"^[^/]*\.data/(pure|plat)lib/", "", path), digest) for path, digest in hashes)
    rows = sorted(f"{path},{digest}" for path, digest in placed if digest and not moved.search(path))
    return hashlib.sha256("\n".join(rows).encode()).hexdigest()[:16]


def record_rows(record: str) -> list[tuple[str, str]]:
    return [(row[0], row[1]) for row in csv.reader(record.splitlines()) if len(row) > 1]


def needed(path: Path) -> Iterator[str]:
    """The libraries that a 64-bit little-endian ELF file asks for."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:6] != b"\x7fELF\x02\x01":
            return
        (table,), (size, count) = struct.unpack_from("<Q", data, 40), struct.unpack_from("<HH", data, 58)
        sections = [struct.unpack_from("<4xI16xQQI", data, table + size * n) for n in range(count)]
        for kind, offset, length, link in sections:
            if kind == 6:  # SHT_DYNAMIC
                for tag, value in struct.iter_unpack("<QQ", data[offset : offset + length]):
                    if tag == 1:  # DT_NEEDED
                        start = sections[link][1] + value
                        yield data[start : data.find(b"\0", start)].decode()


def cuda_needs(distribution: metadata.Distribution, paths: Iterable[str]) -> list[str] | None:
    """The CUDA libraries that its own libraries link. None if it has none, or one cannot be read."""
    libraries = [Path(str(distribution.locate_file(p))) for p in paths if re.search(r"\.so(\.\d+)*$", p)]
    try:
        names = {name for library in libraries for name in needed(library)}
    except (OSError, ValueError, IndexError, struct.error):
        return None
    return sorted(name for name in names if re.match(r"lib(cu(?!rl)|nv|npp)", name)) if libraries else None


def describe(distribution: metadata.Distribution, extras: set[str]) -> dict[str, Any]:
    rows = record_rows(distribution.read_text("RECORD") or "")
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id")
    requires = [each for each in distribution.requires or () if in_use(each, extras)]
    described = {
        "name": distribution.metadata["Name"],
        "version": distribution.version or "",
        "requires": [re.sub(r"[\w+]+://\S+", lambda url: shareable_url(url[0]), each) for each in requires]
        or None,
        "needs": cuda_needs(distribution, (path for path, _ in rows)),
        "files": fingerprint(rows) if rows else None,
        "url": shareable_url(f"git+{origin['url']}@{commit}" if commit else origin.get("url", "")) or None,
        "editable": origin.get("dir_info", {}).get("editable") or None,
    }
    return {key: value for key, value in described.items() if value is not None}


def in_use(requirement: str, extras: set[str]) -> bool:
    guards = re.findall(r"extra *== *['\"]([^'\"]+)", requirement)
    return not guards or any(normal(guard) in extras for guard in guards)


def normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name.strip()).lower()


def packages() -> list[dict[str, Any]]:
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions():
        # An interrupted pip leaves "~name" folders. Of the rest, the first on the path is imported.
        stale = getattr(distribution, "_path", Path()).name.startswith("~")
        if not stale and "Name" in (distribution.metadata or {}):
            found.setdefault(normal(distribution.metadata["Name"]), distribution)
    requirements = [each for distribution in found.values() for each in distribution.requires or ()]
    extras: set[str] = set()
    while True:
        asked = (re.match(r"[\w.-]+ *\[(.+?)\]", each) for each in requirements if in_use(each, extras))
        more = {normal(extra) for match in asked if match for extra in match[1].split(",")} - extras
        if not more:
            return [describe(found[name], extras) for name in sorted(found)]
        extras |= more


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def first(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""


def main() -> None:
    gpus = output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader").splitlines()
    nvcc = output_of(os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin/nvcc", "-V")
    release = Path("/etc/os-release")
    env, hashes = shareable_variables({k: v for k, v in sorted(os.environ.items()) if k.startswith(PREFIXES)})
    host = {
        MARK: FORMAT,
        "python": platform.python_version(),
        "machine": platform.machine(),
        "glibc": platform.libc_ver()[1],
        "os": first(r'PRETTY_NAME="(.*)"', release.read_text() if release.exists() else ""),
        "gpus": sorted({line.rpartition(",")[0] for line in gpus}),
        "driver": gpus[0].rpartition(",")[2].strip() if gpus else "",
        "nvcc": first(r"release (\d+\.\d+)", nvcc or output_of("nvcc", "-V")),
        "env": env,
        "hidden": {name: digest[:CHECKSUM_DIGITS] for name, digest in hashes.items()},
    }
    rows = ",\n".join(json.dumps(package) for package in packages())
    text = f'{json.dumps(host)[:-1]}, "packages": [\n{rows}\n]}}'
    home = os.environ.get("HOME", "").rstrip("/")
    print(re.sub(rf"(?:(?<=[\":=])|(?<=//)){re.escape(home)}(?=[/:\"])", "~", text) if home else text)


if __name__ == "__main__":
    main()
