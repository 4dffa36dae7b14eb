"""Turns installed wheels into a layer: clashes, private runtimes, links, bytecode and RECORD.

Part of gpubake. Its layer writer and its Dockerfiles both run this file, so it has the standard library only.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import json
import marshal
import posixpath
import re
import struct
import subprocess
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

LIBCUDA = "libcuda.so.1"
_CUDA_ERROR_STUB_LIBRARY = 34
_NVML_ERROR_DRIVER_NOT_LOADED = 9
_AVERAGE_BATCH = 256
_UNUSED = re.compile("/(tests?|examples|benchmarks)/")  # A tenth of the code, which a server does not import.
_COMPILER_SETTINGS = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "LC_ALL": "C",
    "MALLOC_TOP_PAD_": str(2**26),  # Or glibc gives each syntax tree's memory back, and asks for it again.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Huge pages spare two thirds of the page faults.
}
# Bytecode is checked by hash: time stamps are all zero, and a user's edit must still take effect.
# A file that does not compile is a template, or code for another Python. Installers skip those too.
# Bytecode notes whether a string of one character is interned, which depends on how Python started.
# Compiling can wait, so it gets the time that writing and unpacking layers leave over.
_COMPILER = """\
import sys
del sys.path[0]
import _frozen_importlib_external as importing, _imp, gc, marshal, posix
posix.nice(10)
gc.disable()
characters = [sys.intern(chr(number)) for number in range(256)]
compiled = {}
for path, source in marshal.loads(sys.stdin.buffer.read()):
    try:
        code = compile(source, path, "exec", dont_inherit=True)
    except Exception:
        continue
    checksum = _imp.source_hash(int.from_bytes(importing.MAGIC_NUMBER, "little"), source)
    compiled[importing.cache_from_source(path)] = bytes(importing._code_to_hash_pyc(code, checksum))
sys.stdout.buffer.write(marshal.dumps(compiled, 2))
"""


class CannotFinish(Exception):
    """The layer cannot be made as the lock describes it."""


class Files(Protocol):
    """The files and links of one layer, by their paths in the image."""

    def paths(self) -> list[str]: ...

    def exists(self, path: str) -> bool: ...

    def read(self, path: str) -> bytes: ...

    def measure(self, path: str) -> tuple[str, int]:
        """Returns a file's sha256 and size."""

    def write(self, path: str, data: bytes, *, executable: bool = False) -> None:
        """Writes a file. An executable file keeps its mode."""

    def link(self, path: str, to: str) -> None: ...

    def remove(self, path: str) -> None: ...


@dataclass(frozen=True)
class Site:
    """Where an image keeps its wheels."""

    venv: str
    site_packages: str
    machine: str
    """x86_64 or aarch64."""
    toolkit: str | None = None
    library_folders: tuple[str, ...] = ()
    """The folders whose libraries must load by name."""

    @property
    def python(self) -> str:
        return f"{self.venv}/bin/python"


class Record:
    """An installed package's RECORD. `rows` has each file's hash and size, by its path in the image."""

    def __init__(self, files: Files, path: str, rows: dict[str, list[str]] | None = None) -> None:
        self.files, self.path, self.site = files, path, path.rsplit("/", 2)[0]
        if rows is None:
            lines = csv.reader(io.StringIO(files.read(path).decode(), newline=""))
            rows = {posixpath.normpath(posixpath.join(self.site, row[0])): row[1:] for row in lines if row}
        self.rows = rows

    @classmethod
    def of(cls, files: Files, site: Site, package: str) -> Record:
        for path in record_paths(files, site):
            if re.sub(r"[-_.]+", "-", path.split("/")[-2].rsplit("-", 2)[0]).lower() == package:
                return cls(files, path)
        raise CannotFinish(f"the wheel of {package} installs no package of that name")

    def save(self) -> None:
        text, inside = io.StringIO(), f"{self.site}/"
        rows = (
            [path[len(inside) :] if path.startswith(inside) else posixpath.relpath(path, self.site), *rest]
            for path, rest in self.rows.items()
        )
        csv.writer(text, lineterminator="\n").writerows(sorted(rows))
        self.files.write(self.path, text.getvalue().encode())


def record_paths(files: Files, site: Site) -> list[str]:
    paths = (path for path in files.paths() if path.endswith(".dist-info/RECORD"))
    return [path for path in paths if path.rsplit("/", 2)[0] == site.site_packages]


def update_records(files: Files, site: Site) -> None:
    """Gives each row its file's hash and size. A path of several packages keeps the hash from each wheel."""
    records = [Record(files, path) for path in record_paths(files, site)]
    claims = Counter(path for record in records for path in record.rows)
    for record in records:
        for path in record.rows:
            if claims[path] == 1 and path != record.path and files.exists(path):
                sha256, size = files.measure(path)
                digest = base64.urlsafe_b64encode(bytes.fromhex(sha256)).rstrip(b"=").decode()
                record.rows[path] = [f"sha256={digest}", str(size)]
        record.save()


def launchers(site: Site, name: str, module: str, attribute: str) -> dict[str, bytes]:
    """Returns the scripts for an entry point, by path. pip also gets its Python's version, as from uv."""
    imported = f"import sys\n\nfrom {module} import {attribute.partition('.')[0]}\n"
    script = f'#!{site.python}\n{imported}\nif __name__ == "__main__":\n    sys.exit({attribute}())\n'
    names = [name, site.site_packages.split("/")[-2].replace("python", "pip")] if name == "pip3" else [name]
    return {f"{site.venv}/bin/{each}": script.encode() for each in names}


def give_up(files: Files, site: Site, package: str, paths: Iterable[str], *, keep_record: bool) -> None:
    """Removes the package's copies of the paths that another package won."""
    record = Record.of(files, site, package)
    for path in (posixpath.normpath(f"{site.site_packages}/{each}") for each in paths):
        if path in record.rows:
            files.remove(path)
            if not keep_record:
                del record.rows[path]
    record.save()


def privatize(
    files: Files, site: Site, package: str, library: str, donor: bytes, patchelf: Sequence[str]
) -> list[dict[str, str]]:
    """Gives the package a copy of `library` that nothing can load by that name, as auditwheel would.

    Returns the entries for `describe`.
    """
    record, patched = Record.of(files, site, package), []
    tops = sorted({posixpath.relpath(path, site.site_packages).partition("/")[0] for path in record.rows})
    top = next((top for top in tops if top.endswith(".libs")), f"{package.replace('-', '_')}.libs")
    folder, name = f"{site.site_packages}/{top}", library.replace(".so", f"-{_sha256(donor)[:8]}.so", 1)
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")

        def run(*arguments: str, check: bool = True) -> str:
            done = subprocess.run([*patchelf, *arguments, copy], capture_output=True, text=True, env={})
            if check and done.returncode:
                raise CannotFinish(f"patchelf cannot give {package} its {library}: {done.stderr.strip()}")
            return done.stdout.strip()

        def keep(path: str, original: bytes, *, executable: bool = False) -> None:
            files.write(path, data := copy.read_bytes(), executable=executable)
            hashes = {"sha256": _sha256(data), "original-sha256": _sha256(original)}
            patched.append({"package": package, "path": path, **hashes})

        copy.write_bytes(donor)
        run("--set-soname", name)
        keep(f"{folder}/{name}", donor, executable=True)
        for path in sorted(filter(files.exists, record.rows)):
            original = files.read(path)
            if not original.startswith(b"\x7fELF") or library.encode() not in original:
                continue
            copy.write_bytes(original)
            # patchelf refuses static programs and GPU code, which need no library anyway.
            if library not in run("--print-needed", check=False).split():
                continue
            run("--replace-needed", library, name)
            search = [entry for entry in run("--print-rpath").split(":") if entry]
            beside = f"$ORIGIN/{posixpath.relpath(folder, posixpath.dirname(path))}".removesuffix("/.")
            if beside not in search:
                # RPATH, because a RUNPATH would stop the file's other libraries from inheriting its search.
                run("--force-rpath", "--set-rpath", ":".join([*search, beside]))
            keep(path, original)
    if len(patched) == 1:
        raise CannotFinish(f"no file of {package} needs {library}, so its private runtime is pointless")
    record.rows[f"{folder}/{name}"] = ["", ""]
    record.save()
    return patched


def describe(description: str, patched: Iterable[dict[str, str]]) -> bytes:
    """Returns the image's description with the files that `privatize` patched."""
    data = json.loads(description) | {"patched": sorted(patched, key=lambda entry: entry["path"])}
    return (json.dumps(data, indent=2) + "\n").encode()


def add_links(files: Files, site: Site) -> None:
    """Adds the names that the linker and the loader look for, since a wheel cannot hold a link."""
    if site.toolkit:
        for path in _libraries(files, f"{site.toolkit}/lib"):
            folder, name = posixpath.split(path)
            if not files.exists(for_linker := f"{folder}/{name.rpartition('.so')[0]}.so"):
                files.link(for_linker, name)
        header, stub = f"{site.toolkit}/include/cuda.h", f"{site.toolkit}/lib/stubs/libcuda.so"
        if files.exists(header) and not files.exists(stub):  # The wheels have nothing for -lcuda to find.
            files.write(stub, driver_stub(site.machine, driver_functions(files.read(header)), loadable=False))
    # The loader searches /usr/lib last, and needs neither LD_LIBRARY_PATH nor a run of ldconfig to do so.
    for folder in site.library_folders:
        for path in _libraries(files, folder):
            if not files.exists(for_loader := f"/usr/lib/{posixpath.basename(path)}"):
                files.link(for_loader, path)


def _libraries(files: Files, folder: str) -> list[str]:
    return sorted(filter(re.compile(re.escape(folder) + r"/lib[^/]+\.so(\.\d+)*").fullmatch, files.paths()))


def driver_functions(header: bytes) -> list[str]:
    """Returns the name of every function in cuda.h, with its forms for a default stream per thread."""
    declared = set(re.findall(r"\bcu[A-Z]\w+", header.decode("latin-1")))
    return [name + stream for name in declared for stream in ("", "_ptds", "_ptsz")]


def driver_stub(machine: str, functions: Iterable[str], *, loadable: bool, soname: str = LIBCUDA) -> bytes:
    """Returns a stand-in for one of the driver's libraries, in which every function reports no driver.

    A stub that is not `loadable` has no segments: the linker accepts it, and the loader refuses it.
    """
    status = _CUDA_ERROR_STUB_LIBRARY if soname == LIBCUDA else _NVML_ERROR_DRIVER_NOT_LOADED
    cpu, code = {  # Each returns `status`.
        "x86_64": (62, struct.pack("<BIBxx", 0xB8, status, 0xC3)),
        "aarch64": (183, struct.pack("<II", 0x52800000 | status << 5, 0xD65F03C0)),
    }[machine]
    text_at = 64 + 3 * 56  # After the file's header and three segment headers.
    titles = b"\0.text\0.dynamic\0.dynsym\0.hash\0.dynstr\0"
    strings, symbols = bytearray(titles + soname.encode() + b"\0"), bytearray(24)
    names = sorted({name.encode() for name in functions})
    for name in names:
        symbols += struct.pack("<IBBHQQ", len(strings), 0x12, 0, 1, text_at, 8)  # A global function in .text.
        strings += name + b"\0"
    hashes = _hash_table(names)
    symbols_at = text_at + len(code) + 7 * 16
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)
    # DT_SONAME, DT_SYMTAB, DT_SYMENT, DT_HASH, DT_STRTAB, DT_STRSZ and DT_NULL.
    tags = {14: len(titles), 6: symbols_at, 11: 24, 4: hashes_at, 5: strings_at, 10: len(strings)}
    dynamic = b"".join(struct.pack("<QQ", *tag) for tag in [*tags.items(), (0, 0)])
    sections = (  # Name, type, flags, linked section, first global symbol, entry size, content.
        (b".text", 1, 6, 0, 0, 0, code),
        (b".dynamic", 6, 3, 5, 0, 16, dynamic),
        (b".dynsym", 11, 2, 5, 1, 24, bytes(symbols)),
        (b".hash", 5, 2, 3, 0, 4, hashes),
        (b".dynstr", 3, 2, 0, 0, 0, bytes(strings) + bytes(-len(strings) % 8)),
    )
    body, table = bytearray(text_at), bytearray(64)
    for title, kind, flags, link, info, size, content in sections:
        place = (len(body), len(body), len(content))
        table += struct.pack("<II4QII2Q", titles.index(title), kind, flags, *place, link, info, 1, size)
        body += content
    segments = (  # Type, flags, start, size, alignment.
        (1, 7, 0, len(body), 0x10000),  # PT_LOAD. Older loaders relocate the dynamic section in place.
        (2, 6, text_at + len(code), len(dynamic), 8),  # PT_DYNAMIC
        (0x6474E551, 6, 0, 0, 16),  # PT_GNU_STACK
    )
    header = (3, cpu, 1, 0, 64 * loadable, len(body), 0, 64, 56, 3 * loadable, 64, 6, 5)
    struct.pack_into("<16sHHI3QI6H", body, 0, b"\x7fELF\2\1\1", *header)
    for number, (kind, flags, start, size, alignment) in enumerate(segments if loadable else ()):
        struct.pack_into("<II6Q", body, 64 + 56 * number, kind, flags, *[start] * 3, size, size, alignment)
    return bytes(body + table)


def _hash_table(names: list[bytes]) -> bytes:
    """Returns the System V symbol hash table."""
    buckets, chains = [0] * (len(names) + 1), [0]
    for number, name in enumerate(names, 1):
        value = 0
        for byte in name:
            value = (value << 4) + byte
            value = (value ^ (value & 0xF0000000) >> 24) & 0x0FFFFFFF
        chains.append(buckets[value % len(buckets)])
        buckets[value % len(buckets)] = number
    words = [len(buckets), len(chains), *buckets, *chains]
    return struct.pack(f"<{len(words)}I", *words)


def source_batches(files: Files, site: Site) -> list[list[str]]:
    """Returns the sources to compile. Names decide where batches end, so a new file changes one batch."""
    batches: list[list[str]] = [[]]
    for path in sorted(files.paths()):
        inside = path.removeprefix(site.site_packages)
        if path.startswith(f"{site.site_packages}/") and path.endswith(".py") and not _UNUSED.search(inside):
            batches[-1].append(path)
            if zlib.crc32(inside.encode()) % _AVERAGE_BATCH == 0:
                batches.append([])
    return [batch for batch in batches if batch]


def compile_batch(python: Sequence[str], sources: list[tuple[str, bytes]]) -> dict[str, bytes]:
    """Returns bytecode by path. Bytecode depends on its process's past, so a batch gets a new process."""
    command = [*python, "-BsS", "-c", _COMPILER]
    with tempfile.TemporaryFile() as given:  # subprocess would feed a pipe 4 KB at a time.
        marshal.dump(sources, given, 2)
        given.seek(0)
        done = subprocess.run(command, stdin=given, capture_output=True, env=_COMPILER_SETTINGS, cwd="/")
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-500:]
        raise CannotFinish(f"Python ended with status {done.returncode} while it compiled bytecode: {said}")
    return dict(marshal.loads(done.stdout))


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
