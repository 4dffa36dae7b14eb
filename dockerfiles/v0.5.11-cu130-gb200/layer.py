#!/usr/bin/env python3
"""Fills and finishes one layer of the image, which is staged under /out. Part of gpubake.

It runs inside the build, so it has the standard library and nothing else.
"""

import argparse
import base64
import csv
import hashlib
import json
import marshal
import multiprocessing
import os
import py_compile
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
import warnings
from importlib.util import cache_from_source
from pathlib import Path

OUT = Path("/out")
PATCHES = "/patched"
UV_CACHE = "/var/cache/uv"
BYTECODE_CACHE = "/var/cache/bytecode"
"""Mounted for a layer that changes with every commit, so that unchanged files keep their bytecode."""
_UV = "/opt/uv"
_MIRRORS = "/run/secrets/mirrors"
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_MANYLINUX = (17, 28, *range(31, 41))  # uv knows these minor versions of glibc and no others.
_BATCH = 64
_KEPT_BATCHES = 500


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


def machine() -> str:
    return _MACHINES[os.environ["TARGETARCH"]]


def install_uv(listing: str, index: "str | None", folder: "str | None") -> None:
    """Installs uv with the pip that comes with Python. Making a venv for it would take far longer."""
    places = (sysconfig.get_config_var("WHEEL_PKG_DIR"), f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled")
    wheels = [wheel for place in places if place for wheel in Path(place).glob("pip-*.whl")]
    if not wheels:
        sys.exit("error: this base's Python comes without pip's wheel; on Debian, install python3-venv")
    pip = [sys.executable, f"{wheels[0]}/pip", "install", "--quiet", "--no-cache-dir", "--no-compile"]
    options = ["--disable-pip-version-check", "--only-binary=:all:"]
    os.environ["PIP_ROOT_USER_ACTION"] = "ignore"  # Older pips lack the option.
    _run_installer([*pip, *options, "--target", _UV], listing, index, folder)


def install(listing: str, index: "str | None", folder: "str | None", into: "str | None") -> None:
    """Installs the wheels of a hashed .txt file, or one NAME==VERSION. Nothing is resolved."""
    glibc = int(os.environ["GLIBC"].split(".")[1])
    known = max((minor for minor in _MANYLINUX if minor <= glibc), default=_MANYLINUX[0])
    uv = [f"{_UV}/bin/uv", "pip", "install", "--no-config", "--no-build"]
    uv += ["--python", f"{os.environ['VENV']}/bin/python"]
    uv += ["--python-platform", f"{machine()}-manylinux_2_{known}"]
    uv += ["--target", into] if into else ["--prefix", str(staged(os.environ["VENV"]))]
    if Path(UV_CACHE).is_dir() and not folder:
        uv += ["--cache-dir", UV_CACHE, "--link-mode=copy"]
    else:
        uv += ["--no-cache", "--link-mode=hardlink"]
    os.environ.update(UV_NO_INSTALLER_METADATA="1", UV_HTTP_TIMEOUT="180")
    _run_installer(uv, listing, index, folder)


def _run_installer(command: "list[str]", listing: str, index: "str | None", folder: "str | None") -> None:
    """`index` names the variable that holds its address. That may have a password, so it is no argument."""
    script = f"if [ -e {_MIRRORS} ]; then . {_MIRRORS}; fi; "
    script += f'export PIP_INDEX_URL="${index}" UV_DEFAULT_INDEX="${index}"; ' if index else ""
    command += ["--no-deps", *(["--require-hashes", "-r"] if listing.endswith(".txt") else []), listing]
    command += ["--no-index", "--find-links", folder] if folder else []
    if status := subprocess.call(["sh", "-euc", script + 'exec "$@"', "sh", *command]):
        sys.exit(status)


def venv(modules: "list[str]", cache_mount: str) -> None:
    """Stages the empty venv with these files in it, and the folder for the caches."""
    staged(cache_mount).mkdir(parents=True)
    shutil.copytree(os.environ["VENV"], staged(os.environ["VENV"]), symlinks=True, dirs_exist_ok=True)
    staged(cache_mount).chmod(0o1777)  # Any UID can write here, and in a volume that Docker makes from it.
    for module in modules:
        shutil.copyfile(module, staged(os.environ["SITE_PACKAGES"]) / module)


def link(path: str, to: str) -> None:
    """Stages a symbolic link. {machine} stands for x86_64 or aarch64."""
    place = staged(path.replace("{machine}", machine()))
    place.parent.mkdir(parents=True, exist_ok=True)
    place.symlink_to(to.replace("{machine}", machine()))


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
    """Adds bytecode and what the linker and the loader need, then removes all that differs between builds."""
    OUT.mkdir(exist_ok=True)
    (staged(os.environ["VENV"]) / ".lock").unlink(missing_ok=True)
    if toolkit := os.environ.get("TOOLKIT"):
        _add_linker_names(staged(toolkit) / "lib")
        header, stub = staged(toolkit) / "include/cuda.h", staged(toolkit) / "lib/stubs/libcuda.so"
        if header.is_file() and not stub.exists():
            stub.parent.mkdir(parents=True, exist_ok=True)
            stub.write_bytes(driver_stub(header.read_text("latin-1"), machine()))
    folders = os.environ.get("LIBRARY_FOLDERS", "").split(":")
    paths = [in_image(path) for folder in folders if folder for path in staged(folder).glob("*")]
    for path, to in loader_links(paths, folders).items():
        link(path, to)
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
            pool.map(_compile_or_copy if Path(BYTECODE_CACHE).is_dir() else _compile, batches, chunksize=1)
    for old in sorted(Path(BYTECODE_CACHE).glob("*"), key=lambda each: each.stat().st_mtime)[:-_KEPT_BATCHES]:
        old.unlink()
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


def loader_links(paths: "list[str]", folders: "list[str]") -> "dict[str, str]":
    """Returns a link in /usr/lib, with its target, for each library that lies directly in one of `folders`.

    The loader searches /usr/lib last, and needs neither LD_LIBRARY_PATH nor a run of ldconfig to do so.
    """
    links: dict[str, str] = {}
    for folder in folders:
        for path in sorted(paths):
            parent, _, name = path.rpartition("/")
            if parent == folder and re.fullmatch(r"lib.+\.so(\.\d+)*", name):
                links.setdefault(f"/usr/lib/{name}", path)
    return links


def driver_stub(header: str, machine: str) -> bytes:
    """Returns the library that -lcuda links against where no driver is mounted. The wheels lack one.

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


def _compile_or_copy(paths: list[str]) -> None:
    """Each batch has a fresh process, so its sources alone decide its bytecode."""
    contents = [(path, sha256(Path(path))) for path in paths]
    kept = Path(BYTECODE_CACHE, hashlib.sha256(ascii((sys.version, contents)).encode()).hexdigest())
    made = {path: Path(cache_from_source(path)) for path in paths}
    if not kept.is_file():
        _compile(paths)
        draft = kept.with_suffix(".draft")
        draft.write_bytes(marshal.dumps({p: code.read_bytes() for p, code in made.items() if code.is_file()}))
        draft.replace(kept)
        return
    kept.touch()
    for path, content in marshal.loads(kept.read_bytes()).items():
        made[path].parent.mkdir(exist_ok=True)
        made[path].write_bytes(content)
        made[path].chmod(Path(path).stat().st_mode & 0o644 | 0o200)  # As Python sets it.


def main() -> None:
    parser = argparse.ArgumentParser(prog="layer", description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add(name: str, run: object) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__)
        command.set_defaults(run=run)
        return command

    def add_installer(name: str, run: object) -> argparse.ArgumentParser:
        command = add(name, run)
        command.add_argument("listing")
        command.add_argument("--index", metavar="VARIABLE")
        command.add_argument("--folder")
        return command

    add_installer("install-uv", install_uv)
    add_installer("install", install).add_argument("--into")
    add("seal", seal)
    command = add("venv", venv)
    command.add_argument("modules", nargs="*")
    command.add_argument("--cache-mount", required=True)
    command = add("link", link)
    command.add_argument("path")
    command.add_argument("to")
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
