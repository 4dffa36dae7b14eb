"""The programs of a private engine, unpacked from Debian's packages into the cache."""

import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from builder.cache import store
from builder.engine.process import run
from builder.errors import EngineError
from builder.files import draft_of, exclusive, write_atomic
from builder.host.apt import open_repository
from builder.host.apt_settings import host_suite
from builder.spec.fields import MACHINES, Arch
from builder.spec.target import host_arch

log = logging.getLogger(__name__)

# Debian 12's own Docker predates buildx. The later suites' programs are Go, and ask little of the host.
_NEWER_SUITES = ("forky", "trixie")
_DOCKER = {
    "docker.io": ("dockerd", "docker-proxy"),
    "docker-cli": ("docker",),
    "docker-buildx": ("docker-buildx",),
    "containerd": ("containerd", "containerd-shim-runc-v2", "ctr"),
    "runc": ("runc",),
    "tini": ("tini-static",),
    "isal": ("igzip",),  # containerd inflates layers with it, if it is there.
    "libisal2": ("libisal.so.2",),
}

# The client looks for plugins in fixed folders only, and buildx also runs by itself.
_CLIENT = """\
#!/bin/sh
here=$(dirname "$0")
if [ "$1" = buildx ]; then shift; exec "$here/docker-buildx" "$@"; fi
exec "$here/docker" "$@"
"""


def docker_programs() -> Path:
    """Returns the folder that holds dockerd and its helpers."""
    return unpack_programs("docker", _DOCKER)


def has_docker_programs() -> bool:
    """Returns whether `docker_programs` would fetch nothing. An earlier gpubake may have fetched fewer."""
    return _has(_folder("docker"), _DOCKER)


def docker_client() -> Path:
    """Returns a `docker` command that has buildx."""
    client = docker_programs() / "client"
    write_script(client, _CLIENT)
    return client


def emulator(arch: Arch) -> Path:
    """Returns a static qemu from Debian 13. Debian 12's crashes on importing torch."""
    name = f"qemu-{MACHINES[arch]}"
    return unpack_programs(name, {"qemu-user/trixie": (name,)}) / name


def write_script(path: Path, text: str) -> None:
    write_atomic(path, text)
    path.chmod(0o755)


def unpack_programs(name: str, packages: Mapping[str, Sequence[str]]) -> Path:
    """Returns a folder with these programs of these packages, fetched once. `package/suite` picks a suite."""
    folder = _folder(name)
    with exclusive(folder.with_name(f"{name}.lock"), f"the {name} programs"):
        if _has(folder, packages):
            return folder
        log.info("Fetching %s from the Debian mirror; nothing is installed", ", ".join(packages))
        with draft_of(folder) as draft, tempfile.TemporaryDirectory(dir=draft) as scratch:
            _fetch(list(packages), tree := Path(scratch))
            for program in chain(*packages.values()):
                # Completion scripts have the programs' names too, and a link may lead to the host's files.
                found = [path.resolve() for path in tree.rglob(program) if path.is_file()]
                found = [path for path in found if path.is_relative_to(tree.resolve())]
                if not found:
                    raise EngineError(f"the mirror's {', '.join(packages)} has no program named {program}")
                shutil.move(max(found, key=lambda path: path.stat().st_size), draft / program)
    return folder


def _folder(name: str) -> Path:
    return store() / "programs" / name


def _has(folder: Path, packages: Mapping[str, Sequence[str]]) -> bool:
    return all((folder / program).is_file() for program in chain(*packages.values()))


def _fetch(packages: list[str], scratch: Path) -> None:
    suites = [*_NEWER_SUITES, host_suite() or _NEWER_SUITES[-1]]
    with open_repository(suites, host_arch(), updates=False) as archive:
        fixed = [package for package in packages if "/" in package]
        free = [package for package in packages if package not in fixed]
        files = archive.download([*fixed, *(archive.newest_that_runs_here(free) if free else ())], scratch)

    def unpack(file: Path) -> None:
        run(["dpkg-deb", "--extract", file, file.with_suffix("")], doing=f"unpack {file.name}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(unpack, files))
