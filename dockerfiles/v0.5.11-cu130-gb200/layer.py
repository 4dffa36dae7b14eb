#!/usr/bin/env python3
"""Fills and finishes one layer of the image, which is staged under /out. Part of gpubake.

It runs inside the build, so it has the standard library, finish.py and nothing else.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import PathDistribution
from pathlib import Path

if __package__:
    from builder.layers import finish
else:
    import finish  # type: ignore[import-not-found, no-redef]

OUT = Path("/out")
PATCHES = "/patched"
UV_CACHE = "/var/cache/uv"
_UV = "/opt/uv"
_MIRRORS = "/run/secrets/mirrors"
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_MANYLINUX = (17, 28, *range(31, 41))  # uv knows these minor versions of glibc and no others.


class Staged:
    """The layer's files under /out, as `finish.Files` asks for them."""

    def paths(self) -> list[str]:
        files = (path for path in OUT.rglob("*") if path.is_symlink() or path.is_file())
        return [str(path).removeprefix(str(OUT)) for path in files]

    def exists(self, path: str) -> bool:
        return os.path.lexists(staged(path))

    def read(self, path: str) -> bytes:
        return staged(path).read_bytes()

    def measure(self, path: str) -> tuple[str, int]:
        checksum = hashlib.sha256()
        with staged(path).open("rb") as stream:
            while chunk := stream.read(2**20):
                checksum.update(chunk)
            return checksum.hexdigest(), stream.tell()

    def write(self, path: str, data: bytes, *, executable: bool = False) -> None:
        executable = executable or os.access(staged(path), os.X_OK)
        self._make_way(path).write_bytes(data)
        staged(path).chmod(0o755 if executable else 0o644)

    def link(self, path: str, to: str) -> None:
        self._make_way(path).symlink_to(to)

    def remove(self, path: str) -> None:
        staged(path).unlink(missing_ok=True)
        with suppress(OSError):
            os.removedirs(staged(path).parent)

    def _make_way(self, path: str) -> Path:
        staged(path).parent.mkdir(parents=True, exist_ok=True)
        staged(path).unlink(missing_ok=True)  # It may be a hard link to another of uv's files.
        return staged(path)


FILES = Staged()


def staged(path: str) -> Path:
    return OUT / path.lstrip("/")


def site() -> finish.Site:
    folders = tuple(filter(None, os.environ.get("LIBRARY_FOLDERS", "").split(":")))
    machine, toolkit = _MACHINES[os.environ["TARGETARCH"]], os.environ.get("TOOLKIT")
    return finish.Site(os.environ["VENV"], os.environ["SITE_PACKAGES"], machine, toolkit, folders)


def install_uv(listing: str, index: str | None, folder: str | None) -> None:
    """Installs uv with the pip that comes with Python. Making a venv for it would take far longer."""
    places = (sysconfig.get_config_var("WHEEL_PKG_DIR"), f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled")
    wheels = [wheel for place in places if place for wheel in Path(place).glob("pip-*.whl")]
    if not wheels:
        sys.exit("error: this base's Python comes without pip's wheel; on Debian, install python3-venv")
    pip = [sys.executable, f"{wheels[0]}/pip", "install", "--quiet", "--no-cache-dir", "--no-compile"]
    options = ["--disable-pip-version-check", "--only-binary=:all:"]
    os.environ["PIP_ROOT_USER_ACTION"] = "ignore"  # Older pips lack the option.
    _run_installer([*pip, *options, "--target", _UV], listing, index, folder)


def install(listing: str, index: str | None, folder: str | None, into: str | None) -> None:
    """Installs the wheels of a hashed .txt file, or one NAME==VERSION. Nothing is resolved."""
    glibc, where = int(os.environ["GLIBC"].split(".")[1]), site()
    known = max((minor for minor in _MANYLINUX if minor <= glibc), default=_MANYLINUX[0])
    uv = [f"{_UV}/bin/uv", "pip", "install", "--no-config", "--no-build", "--python", where.python]
    uv += ["--python-platform", f"{where.machine}-manylinux_2_{known}"]
    uv += ["--target", into] if into else ["--prefix", str(staged(where.venv))]
    if Path(UV_CACHE).is_dir() and not folder:
        uv += ["--cache-dir", UV_CACHE, "--link-mode=copy"]
    else:
        uv += ["--no-cache", "--link-mode=hardlink"]
    os.environ.update(UV_NO_INSTALLER_METADATA="1", UV_HTTP_TIMEOUT="180")
    before = set(finish.record_paths(FILES, where))
    _run_installer(uv, listing, index, folder)
    if not into:
        _as_pypa_installs(where, set(finish.record_paths(FILES, where)) - before)


def _run_installer(command: list[str], listing: str, index: str | None, folder: str | None) -> None:
    """`index` names the variable that holds its address. That may have a password, so it is no argument."""
    script = f"if [ -e {_MIRRORS} ]; then . {_MIRRORS}; fi; "
    script += f'export PIP_INDEX_URL="${index}" UV_DEFAULT_INDEX="${index}"; ' if index else ""
    command += ["--no-deps", *(["--require-hashes", "-r"] if listing.endswith(".txt") else []), listing]
    command += ["--no-index", "--find-links", folder] if folder else []
    if status := subprocess.call(["sh", "-euc", script + 'exec "$@"', "sh", *command]):
        sys.exit(status)


def _as_pypa_installs(where: finish.Site, records: set[str]) -> None:
    """Undoes what is particular to uv: its scripts, its lock, empty folders, and a wheel's own bytecode."""
    staged(f"{where.venv}/.lock").unlink(missing_ok=True)
    for path in FILES.paths():
        if "/__pycache__/" in path:
            FILES.remove(path)
    for path in records:
        record = finish.Record(FILES, path)
        record.rows = {each: row for each, row in record.rows.items() if FILES.exists(each)}
        record.save()
        staged(path).chmod(0o644)  # Some wheels mark their RECORD as executable.
        for point in PathDistribution(staged(path).parent).entry_points:
            if point.group in ("console_scripts", "gui_scripts"):
                for place, script in finish.launchers(where, point.name, point.module, point.attr).items():
                    FILES.write(place, script, executable=True)
    for folder, _, _ in os.walk(staged(where.venv), topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()


def venv(modules: list[str], cache_mount: str) -> None:
    """Stages the empty venv with these files in it, and the folder for the caches."""
    staged(cache_mount).mkdir(parents=True)
    shutil.copytree(site().venv, staged(site().venv), symlinks=True, dirs_exist_ok=True)
    staged(cache_mount).chmod(0o1777)  # Any UID can write here, and in a volume that Docker makes from it.
    for module in modules:
        FILES.write(f"{site().site_packages}/{module}", Path(module).read_bytes())


def link(path: str, to: str) -> None:
    """Stages a symbolic link. {machine} stands for x86_64 or aarch64."""
    FILES.link(path.replace("{machine}", site().machine), to.replace("{machine}", site().machine))


def give_up(package: str, listing: Path, keep_record: bool) -> None:
    """Removes the package's copies of the paths that another package won."""
    finish.give_up(FILES, site(), package, json.loads(listing.read_bytes()), keep_record=keep_record)


def privatize(package: str, library: str, donor: Path) -> None:
    """Gives the package a renamed copy of a library."""
    patchelf = [shutil.which("patchelf") or "patchelf"]
    patched = finish.privatize(FILES, site(), package, library, donor.read_bytes(), patchelf)
    Path(PATCHES).mkdir(exist_ok=True)
    Path(PATCHES, f"{package}-{library}.json").write_text(json.dumps(patched))


def describe(description: Path, output: Path) -> None:
    """Copies the image's description, adding the files that were patched."""
    patched = [entry for path in Path(PATCHES).rglob("*.json") for entry in json.loads(path.read_bytes())]
    output.write_bytes(finish.describe(description.read_text("utf-8"), patched))


def seal() -> None:
    """Adds links and bytecode, makes RECORD true, and zeroes every time stamp."""

    def compile_batch(batch: list[str]) -> None:
        sources = [(path, FILES.read(path)) for path in batch]
        for path, bytecode in finish.compile_batch([sys.executable], sources).items():
            FILES.write(path, bytecode)

    OUT.mkdir(exist_ok=True)
    finish.add_links(FILES, site())
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_batch, finish.source_batches(FILES, site())))
    finish.update_records(FILES, site())
    for path in (OUT, *OUT.rglob("*")):
        os.utime(path, (0, 0), follow_symlinks=False)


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
    try:
        arguments.pop("run")(**arguments)
    except finish.CannotFinish as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
