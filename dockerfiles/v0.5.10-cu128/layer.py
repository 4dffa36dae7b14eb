#!/usr/bin/env python3
"""Finishes one layer of the image, which is staged under /out. Part of gpubake.

It runs inside the build, so it has the standard library and nothing else.
"""

import argparse
import base64
import csv
import hashlib
import json
import multiprocessing
import os
import py_compile
import re
import shutil
import struct
import subprocess
import sys
import warnings
from pathlib import Path

OUT = Path("/out")
PATCHES = "/patched"
_BATCH = 64


class Distribution:
    """An installed package. Its RECORD is kept true to the files on disk."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.site = staged(os.environ["SITE_PACKAGES"])
        self._record = next(
            info / "RECORD"
            for info in self.site.glob("*.dist-info")
            if re.sub(r"[-_.]+", "-", info.stem.rpartition("-")[0]).lower() == name
        )
        with self._record.open(encoding="utf-8", newline="") as stream:
            self.rows = {row[0]: row[1:] for row in csv.reader(stream) if row}

    def note(self, path: Path) -> None:
        digest = base64.urlsafe_b64encode(bytes.fromhex(sha256(path))).rstrip(b"=").decode()
        self.rows[os.path.relpath(path, self.site)] = [f"sha256={digest}", str(path.stat().st_size)]

    def save(self) -> None:
        self._record.unlink()
        with self._record.open("w", encoding="utf-8", newline="") as stream:
            rows = ([path, *rest] for path, rest in sorted(self.rows.items()))
            csv.writer(stream, lineterminator="\n").writerows(rows)


def staged(path: str) -> Path:
    return OUT / path.lstrip("/")


def in_image(path: "Path | str") -> str:
    return "/" + os.path.relpath(path, OUT)


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def give_up(package: str, listing: Path, keep_record: bool) -> None:
    """Removes the package's copies of the paths that another package won."""
    distribution = Distribution(package)
    for path in json.loads(listing.read_bytes()):
        if path in distribution.rows:
            (distribution.site / path).unlink(missing_ok=True)
            if not keep_record:
                del distribution.rows[path]
    distribution.save()


def privatize(package: str, library: str, donor: Path) -> None:
    """Gives the package a copy of `library` that nothing can load by that name, as auditwheel would."""
    distribution = Distribution(package)
    files = [Path(os.path.normpath(distribution.site / path)) for path in sorted(distribution.rows)]
    users = [path for path in files if library in _needed(path)]
    if not users:
        sys.exit(f"error: no file of {package} needs {library}, so its private runtime is pointless")
    tops = sorted({path.partition("/")[0] for path in distribution.rows})
    folder = next((top for top in tops if top.endswith(".libs")), f"{package.replace('-', '_')}.libs")
    copy = distribution.site / folder / library.replace(".so", f"-{sha256(donor)[:8]}.so", 1)
    copy.parent.mkdir(exist_ok=True)
    shutil.copy(donor, copy)
    originals = {path: sha256(path) for path in [copy, *users]}
    _patchelf("--set-soname", copy.name, copy)
    for path in users:
        _patchelf("--replace-needed", library, copy.name, path)
        search = [entry for entry in _patchelf("--print-rpath", path).split(":") if entry]
        beside = f"$ORIGIN/{os.path.relpath(copy.parent, path.parent)}".removesuffix("/.")
        if beside not in search:
            # RPATH, because a RUNPATH would stop the file's other libraries from inheriting its search.
            _patchelf("--force-rpath", "--set-rpath", ":".join([*search, beside]), path)
    entries = []
    for path, original in originals.items():
        distribution.note(path)
        entries.append(
            {"package": package, "path": in_image(path), "sha256": sha256(path), "original-sha256": original}
        )
    distribution.save()
    Path(PATCHES).mkdir(exist_ok=True)
    Path(PATCHES, f"{package}-{library}.json").write_text(json.dumps(entries))


def _needed(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with path.open("rb") as stream:
        if stream.read(4) != b"\x7fELF":
            return []
    # patchelf refuses static programs and GPU code, which need no library anyway.
    return subprocess.run(["patchelf", "--print-needed", path], capture_output=True, text=True).stdout.split()


def _patchelf(*arguments: "Path | str") -> str:
    return subprocess.run(
        ["patchelf", *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


def describe(description: Path, output: Path) -> None:
    """Copies the image's description, adding the files that were patched."""
    data = json.loads(description.read_bytes())
    lists = [json.loads(path.read_bytes()) for path in sorted(Path(PATCHES).rglob("*.json"))]
    data["patched"] = [entry for entries in lists for entry in entries]
    output.write_text(json.dumps(data, indent=2) + "\n")


def seal() -> None:
    """Adds bytecode and what linkers need, then takes away everything that differs from build to build."""
    OUT.mkdir(exist_ok=True)
    (staged(os.environ["VENV"]) / ".lock").unlink(missing_ok=True)
    if toolkit := os.environ.get("TOOLKIT"):
        _add_linker_names(staged(toolkit) / "lib")
        header, stub = staged(toolkit) / "include/cuda.h", staged(toolkit) / "lib/stubs/libcuda.so"
        if header.is_file() and not stub.exists():
            stub.parent.mkdir(parents=True, exist_ok=True)
            stub.write_bytes(driver_stub(header.read_text("latin-1"), os.environ["MACHINE"]))
    sources = sorted(
        str(Path(folder, name))
        for folder, _, names in os.walk(staged(os.environ["SITE_PACKAGES"]))
        for name in names
        if name.endswith(".py") and "/tests/" not in f"{folder}/"  # A tenth of the code, and never imported.
    )
    # Bytecode can depend on what its process compiled before, so each fixed batch gets a fresh one.
    batches = [sources[start : start + _BATCH] for start in range(0, len(sources), _BATCH)]
    if batches:
        with multiprocessing.get_context("fork").Pool(
            len(os.sched_getaffinity(0)), maxtasksperchild=1
        ) as pool:
            pool.map(_compile, batches, chunksize=1)
    for folder, folders, names in os.walk(OUT):
        for name in folders + names:
            os.utime(Path(folder, name), (0, 0), follow_symlinks=False)
    os.utime(OUT, (0, 0))


def _add_linker_names(folder: Path) -> None:
    """Wheels cannot hold links, so they ship libcudart.so.13 without the libcudart.so that -lcudart needs."""
    for library in sorted(folder.glob("lib*.so.*")):
        link = folder / (library.name.partition(".so.")[0] + ".so")
        if not os.path.lexists(link):
            link.symlink_to(library.name)


def driver_stub(header: str, machine: str) -> bytes:
    """What -lcuda links against where no driver is mounted. The toolkit's wheels lack one.

    It has the driver's soname and every function in cuda.h, and no code, so it can never be loaded.
    """
    declared = set(re.findall(r"\bcu[A-Z]\w+", header))
    names = sorted(name + stream for name in declared for stream in ("", "_ptds", "_ptsz"))
    titles = b"\0.dynstr\0.dynsym\0.dynamic\0.text\0"
    strings, symbols = bytearray(titles + b"libcuda.so.1\0"), bytearray(24)
    for name in names:
        symbols += struct.pack("<IBBHQQ", len(strings), 0x12, 0, 4, 0, 0)  # A global function in .text.
        strings += name.encode() + b"\0"
    sections = (  # Name, type, flags, linked section, first global symbol, entry size, content.
        (b".dynstr", 3, 2, 0, 0, 0, bytes(strings)),
        (b".dynsym", 11, 2, 1, 1, 24, bytes(symbols)),
        (b".dynamic", 6, 3, 1, 0, 16, struct.pack("<4Q", 14, len(titles), 0, 0)),  # DT_SONAME
        (b".text", 1, 6, 0, 0, 0, bytes(8)),
    )
    body, table = bytearray(64), bytearray(64)
    for title, kind, flags, link, info, size, content in sections:
        place = (0, len(body), len(content))
        table += struct.pack("<II4QII2Q", titles.index(title), kind, flags, *place, link, info, 8, size)
        body += content + bytes(-len(content) % 8)
    cpu = {"x86_64": 62, "aarch64": 183}[machine]
    body[:64] = struct.pack(
        "<16sHHI3QI6H", b"\x7fELF\2\1\1", 3, cpu, 1, 0, 0, len(body), 0, 64, 0, 0, 64, 5, 1
    )
    return bytes(body + table)


def _compile(paths: list[str]) -> None:
    warnings.simplefilter("ignore")
    # Checked by hash: time stamps are all zero, and a source that a user edits must still take effect.
    mode = py_compile.PycInvalidationMode.CHECKED_HASH
    for path in paths:
        try:
            py_compile.compile(path, dfile=in_image(path), doraise=True, invalidation_mode=mode)
        except py_compile.PyCompileError:
            continue  # A template, or code for another Python. Installers skip those too.


def main() -> None:
    parser = argparse.ArgumentParser(prog="layer", description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add(name: str, run: object) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__)
        command.set_defaults(run=run)
        return command

    add("seal", seal)
    command = add("give-up", give_up)
    command.add_argument("package")
    command.add_argument("listing", type=Path)
    command.add_argument("--keep-record", action="store_true")
    command = add("privatize", privatize)
    command.add_argument("package")
    command.add_argument("library")
    command.add_argument("donor", type=Path)
    command = add("describe", describe)
    command.add_argument("description", type=Path)
    command.add_argument("output", type=Path)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
