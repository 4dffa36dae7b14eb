#!/usr/bin/env python3
"""Builds a wheel from a source tree or an sdist. Part of gpubake.

It runs inside the build, so it has the standard library and nothing else.
"""

import argparse
import base64
import hashlib
import importlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

ROOT_VARIABLE = "GPUBAKE_BUILD_ROOT"
"""Names the folder that stands for the root, in a build outside a container."""
_ROOT = Path(os.environ.get(ROOT_VARIABLE, "/"))
SOURCE = _ROOT / "source"
BUILT = _ROOT / "built"
CARGO_CACHE = str(_ROOT / "var/cache/cargo")
METADATA_ONLY = "GPUBAKE_METADATA_ONLY"
_MIRRORS = "/run/secrets/mirrors"
_PLUGIN = _ROOT / "tmp/file-finder"
_EARLIEST_IN_ZIP = 315619200
# The wheel is unpacked at once, and a line for every file would push errors out of BuildKit's log.
_SETUPTOOLS_SETTINGS = "[global]\nverbose = 0\n[bdist_wheel]\ncompression = stored\n"

# setuptools-scm tells setuptools which files git tracks, and so which data files go into the wheel.
# The tree comes without its repository, and has nothing but those files.
_FILE_FINDER = f"""import json, os
def find(folder=""):
    top = os.path.abspath(folder) + "/"
    with open({str(_PLUGIN / "files.json")!r}) as stream:
        return [os.path.join(folder, path[len(top):]) for path in json.load(stream) if path.startswith(top)]
"""


def unpack_sdist(archive: Path) -> None:
    """uv would unpack it in a random folder, whose name compilers write into their output."""
    shutil.unpack_archive(archive, top := _ROOT / "sdist")
    inner = list(top.iterdir())
    (inner[0] if len(inner) == 1 and inner[0].is_dir() else top).rename(SOURCE)


def unpack_tree(archive: Path) -> None:
    with tarfile.open(archive, encoding="utf-8") as tree:
        for member in tree:
            path = SOURCE / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.issym():
                path.symlink_to(member.linkname)
            elif content := tree.extractfile(member):
                path.write_bytes(content.read())
                path.chmod(member.mode)
                os.utime(path, (_EARLIEST_IN_ZIP, _EARLIEST_IN_ZIP))


def set_up_toolkit(home: Path) -> None:
    """Makes a CUDA_HOME of the toolkit's wheels, as an image that has the compiler does."""
    finish = importlib.import_module("finish")
    links = {home / "lib64": "lib"}
    links |= {
        each.with_name(f"{each.name.partition('.so')[0]}.so"): each.name for each in home.glob("lib/*.so.*")
    }
    for link, to in links.items():
        if not os.path.lexists(link):
            link.symlink_to(to)
    header, stub = home / "include/cuda.h", home / "lib/stubs/libcuda.so"
    if header.exists() and not stub.exists():
        stub.parent.mkdir(parents=True, exist_ok=True)
        functions = finish.driver_functions(header.read_bytes())
        stub.write_bytes(finish.driver_stub(platform.machine(), functions, loadable=False))
    os.environ["CUDA_HOME"] = str(home)
    for name, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib"), ("LIBRARY_PATH", "lib/stubs")):
        os.environ[name] = os.pathsep.join(filter(None, [str(home / folder), os.environ.get(name)]))


def date_by_content(paths: "list[str]", record: Path) -> None:
    """Dates each file and folder by the build that first saw it as it is. Cargo judges by time stamps."""
    before = json.loads(record.read_bytes()) if record.is_file() else {}
    files = (path for path in map(Path, paths) if not path.is_symlink())
    digests = {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    digests |= {folder: "/".join(sorted(names + inner)) for folder, inner, names in os.walk(SOURCE)}
    now, after = time.time_ns(), {}
    for path, digest in digests.items():
        known, date = before.get(path, ("", now))
        after[path] = digest, date if known == digest else now
        os.utime(path, ns=(after[path][1],) * 2)
    record.with_suffix(".new").write_text(json.dumps(after))
    record.with_suffix(".new").replace(record)


def list_files_for_setuptools(paths: "list[str]") -> None:
    info = _PLUGIN / "gpubake_file_finder-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: gpubake-file-finder\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[setuptools.file_finders]\ngpubake = gpubake_file_finder:find\n")
    (_PLUGIN / "gpubake_file_finder.py").write_text(_FILE_FINDER)
    (_PLUGIN / "files.json").write_text(json.dumps(paths))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_PLUGIN)]))


def prepare_metadata(folder: Path) -> bool:
    """Writes BUILT/requires.txt with what the back end needs, and METADATA if it has all of that.

    Returns False if the back end can tell the metadata only by building the wheel.
    """
    import tomllib

    path = folder / "pyproject.toml"
    system = tomllib.loads(path.read_text("utf-8-sig")).get("build-system", {}) if path.is_file() else {}
    module, _, inner = system.get("build-backend", "setuptools.build_meta:__legacy__").partition(":")
    os.chdir(folder)
    sys.path[:1] = [*map(os.path.abspath, system.get("backend-path", ())), str(_PLUGIN)]
    backend = importlib.import_module(module)
    for name in filter(None, inner.split(".")):
        backend = getattr(backend, name)
    wanted: list[str] = getattr(backend, "get_requires_for_build_wheel", list)()
    (BUILT / "requires.txt").write_text("".join(f"{each}\n" for each in wanted))
    present = {_normal(each.metadata["Name"]) for each in importlib.metadata.distributions()}
    if any(_normal(each) not in present for each in wanted if ";" not in each):
        return True
    if not hasattr(backend, "prepare_metadata_for_build_wheel"):
        return False
    output = tempfile.mkdtemp()
    info = backend.prepare_metadata_for_build_wheel(output)
    (BUILT / "METADATA").write_bytes(Path(output, info, "METADATA").read_bytes())
    return True


def _normal(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def build_wheel(folder: Path) -> Path:
    """Cargo gets the proxies and the certificate that installers get."""
    script = f"if [ -e {_MIRRORS} ]; then . {_MIRRORS}; fi; "
    script += 'if [ "${SSL_CERT_FILE-}" ]; then export CARGO_HTTP_CAINFO="$SSL_CERT_FILE"; fi; exec "$@"'
    uv = ["uv", "build", "--wheel", "--no-config", "--no-cache", "--no-build-isolation"]
    uv += ["--python", sys.executable, "--out-dir", str(BUILT), str(folder)]
    settings = Path(tempfile.mkdtemp(), "setuptools.cfg")
    settings.write_text(_SETUPTOOLS_SETTINGS)
    os.environ.setdefault("DIST_EXTRA_CONFIG", str(settings))
    if status := subprocess.call(["sh", "-euc", script, "sh", *uv]):
        sys.exit(status)
    return next(BUILT.glob("*.whl"))


def make_editable(wheel: Path, folder: Path, paths: "list[str]", mount: str, hook: Path) -> None:
    """Adds the hook that imports the wheel's modules from a checkout, if one is mounted at `mount`."""
    files = set(paths)
    with zipfile.ZipFile(wheel) as archive:
        names = [
            name for name in archive.namelist() if name.endswith((".py", ".so")) and ".data/" not in name
        ]
    tops = {name.split("/")[0] for name in names}
    homes = {top: home for top in tops if (home := _home(top, names, folder, files))}
    if not homes:
        sys.exit("error: no module of the wheel is a file of the tree, so nothing can be edited")
    built = {
        _module(name): name
        for name in names
        if (home := homes.get(name.split("/")[0])) and f"{home}/{name}" not in files
    }
    roots = {
        _module(top): os.path.normpath(f"{mount}/{home.relative_to(SOURCE)}") for top, home in homes.items()
    }
    module = f"_gpubake_editable_{wheel.name.partition('-')[0].replace('.', '_')}"
    url = Path(mount, folder.relative_to(SOURCE)).as_uri()
    settings = ", ".join(ascii(each) for each in (mount, sorted(roots.items()), sorted(built.items())))
    added = {
        f"{module}.py": hook.read_text(),
        f"{module}.pth": f"import {module}; {module}.install({settings})\n",
        "{info}/direct_url.json": json.dumps({"url": url, "dir_info": {"editable": True}}),
    }
    _add_to_wheel(wheel, added)


def _module(path: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{folder}/{name.partition('.')[0]}".removesuffix("/__init__").strip("/").replace("/", ".")


def _home(top: str, names: "list[str]", folder: Path, files: "set[str]") -> "Path | None":
    """Returns the folder of the tree that holds the wheel's top-level module or package `top`."""
    inner = [name for name in names if name.split("/")[0] == top and name.endswith(".py")]
    places = [folder, *sorted(each for each in folder.iterdir() if each.is_dir())]
    return next((place for place in places if any(f"{place}/{name}" in files for name in inner)), None)


def _add_to_wheel(wheel: Path, texts: "dict[str, str]") -> None:
    draft = wheel.with_suffix(".draft")
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(draft, "w") as new:
        record = next(n for n in old.namelist() if n.count("/") == 1 and n.endswith(".dist-info/RECORD"))
        rows = old.read(record).decode().splitlines()
        for member in old.infolist():
            if member.filename != record:
                content, member.compress_type = old.read(member), zipfile.ZIP_STORED
                new.writestr(member, content)
        for name, text in texts.items():
            path, data = name.replace("{info}", record.partition("/")[0]), text.encode()
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            rows.append(f"{path},sha256={digest},{len(data)}")
            new.writestr(path, data)
        new.writestr(record, "".join(f"{row}\n" for row in rows))
    draft.replace(wheel)


def main() -> None:
    parser = argparse.ArgumentParser(prog="source", description=__doc__)
    parser.add_argument("--tree", type=Path, help="an archive; with neither it nor --sdist, SOURCE is ready")
    parser.add_argument("--sdist", type=Path)
    parser.add_argument("--sha256")
    parser.add_argument("--toolkit", type=Path)
    parser.add_argument("--version", required=True, help="the version that the lock holds")
    parser.add_argument("--subdirectory", default="")
    parser.add_argument("--tracked-files", action="store_true", help="stand in for setuptools-scm's list")
    parser.add_argument("--editable", nargs=2, metavar=("MOUNT", "HOOK"))
    arguments = parser.parse_args()

    if archive := arguments.tree or arguments.sdist:
        if arguments.sha256 not in (None, hashlib.sha256(archive.read_bytes()).hexdigest()):
            sys.exit(f"error: {archive} is not the source that was locked")
        (unpack_tree if arguments.tree else unpack_sdist)(archive)
    paths = sorted(str(each) for each in SOURCE.rglob("*") if each.is_file())
    folder = SOURCE / arguments.subdirectory
    if arguments.toolkit:
        set_up_toolkit(arguments.toolkit)
    if Path(CARGO_CACHE).is_dir():
        date_by_content(paths, Path(CARGO_CACHE, "dates.json"))
        os.environ.update(CARGO_HOME=f"{CARGO_CACHE}/home", CARGO_TARGET_DIR=f"{CARGO_CACHE}/target")
    if arguments.tracked_files:
        list_files_for_setuptools(paths)
    BUILT.mkdir()
    if METADATA_ONLY in os.environ:
        if not prepare_metadata(folder):
            with zipfile.ZipFile(build_wheel(folder)) as archive:
                (name,) = (each for each in archive.namelist() if each.endswith(".dist-info/METADATA"))
                (BUILT / "METADATA").write_bytes(archive.read(name))
        return
    wheel = build_wheel(folder)
    if wheel.name.split("-")[1].partition("+")[0] != arguments.version.partition("+")[0]:
        sys.exit(f"error: the source was locked as version {arguments.version}, and built {wheel.name}")
    if arguments.editable:
        make_editable(wheel, folder, paths, arguments.editable[0], Path(arguments.editable[1]))


if __name__ == "__main__":
    main()
