"""A stand-in for the Debian base, made from the package mirror when no registry answers.

The packages are laid out here and set up in a container, so it takes no root and works on a remote engine.
"""

import io
import logging
import re
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from builder.cache import store
from builder.engine import containers
from builder.engine.engine import LABEL, Engine
from builder.engine.process import run
from builder.errors import BadInput
from builder.files import draft_of, exclusive, sha256_of
from builder.host import emulation
from builder.host.apt import open_repository
from builder.spec.fields import ARCHES, Arch

log = logging.getLogger(__name__)

REPOSITORY = "localhost/gpubake/base"
FORMAT = 2
MINIMAL = ("?essential", "apt", "mawk", "usr-is-merged")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_MERGED = ("bin", "sbin", "lib", "lib64")
_LEFT_OUT = ("usr/share/man/", "usr/share/info/", "usr/share/locale/", "usr/share/doc/")
_SECONDS = 1800

_FILES = {
    "var/lib/dpkg/status": "",
    "etc/dpkg/dpkg.cfg.d/container": "force-unsafe-io\n"
    + "".join(f"path-exclude /{folder}*\n" for folder in _LEFT_OUT)
    + "path-include /usr/share/doc/*/copyright\n",
    "etc/apt/apt.conf.d/container": 'Acquire::Languages "none";\nAcquire::GzipIndexes "true";\n',
    "usr/sbin/policy-rc.d": "#!/bin/sh\n# No package starts a service in a container.\nexit 101\n",
}

# The first few packages' scripts need each other's effects, so their order is fixed.
_SET_UP = """\
cd /debs
ln -s mawk /usr/bin/awk
for name in base-passwd base-files dpkg libc6 perl-base mawk debconf; do
    if [ $name = mawk ]; then rm /usr/bin/awk; fi
    dpkg --force-depends --install ${name}_*.deb
    rm ${name}_*.deb
done
dpkg --force-depends --unpack *.deb
dpkg --force-depends --force-configure-any --configure --pending
test -z "$(dpkg --audit)"
rm -rf /debs /var/log/*.log /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/cache/ldconfig/aux-cache
"""


def stand_in(engine: Engine, suite: str, arch: Arch) -> tuple[str, dict[str, Any]]:
    """Returns the stand-in's name and `docker inspect` data. Its archive is kept, so its digest is stable."""
    name = f"{REPOSITORY}:{suite}-{arch}-{FORMAT}"
    folder = _folder(suite, arch)
    with exclusive(folder.with_name(f"{folder.name}.lock"), f"the {arch} base"):
        if engine.image(name) is None and not _load(engine, folder / "image.tar", name):
            log.info("Bootstrapping Debian %s for %s from the package mirror; this is done once", suite, arch)
            with draft_of(folder) as draft:
                _bootstrap(engine, suite, arch, name, draft)
        with engine.errors(f"inspect {name}"):
            return name, engine.client.images.get(name).attrs


def cached_stand_ins(suite: str) -> list[Arch]:
    return [arch for arch in ARCHES if _folder(suite, arch).exists()]


def _folder(suite: str, arch: Arch) -> Path:
    return store() / "bases" / f"stand-in-{FORMAT}-{suite}-{arch}"


def _load(engine: Engine, archive: Path, name: str) -> bool:
    """Loads the archive into the engine. Returns False if it is missing or damaged."""
    try:
        intact = archive.with_suffix(".sha256").read_bytes() == sha256_of(archive).encode()
    except (OSError, BadInput):
        return False
    if intact:
        engine.docker("load", f"--input={archive}", doing=f"load {name}")
    return intact


def _bootstrap(engine: Engine, suite: str, arch: Arch, name: str, folder: Path) -> None:
    emulation.require(engine, arch)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with open_repository([suite], arch) as archive:
            debs = archive.download_with_dependencies(MINIMAL, Path(scratch))
        files: dict[str, str | Path] = {**_FILES, "etc/apt/sources.list": public_sources(debs, suite)}
        files |= {f"debs/{deb.name}": deb for deb in debs}
        tree = Path(scratch, "tree.tar")
        write_tree(tree, debs, files)
        unpacked = f"{name}-unpacked"
        try:
            import_tree(engine, tree, unpacked, arch)
            env = {"DEBIAN_FRONTEND": "noninteractive"}
            command = ["/bin/sh", "-ec", _SET_UP]
            job = containers.ContainerConfig(
                image=unpacked, arch=arch, command=command, env=env, seconds=_SECONDS
            )
            with containers.started(engine, job) as (container, wait):
                if (outcome := wait()).status != 0:
                    raise engine.failure(f"set up Debian {suite} for {arch}", outcome.stdout + outcome.stderr)
                engine.docker("export", f"--output={tree}", str(container.id), doing=f"export {name}")
        finally:
            engine.remove_image(unpacked)
        import_tree(engine, tree, name, arch)
    engine.docker("save", f"--output={folder / 'image.tar'}", name, doing=f"save {name}")
    (folder / "image.sha256").write_text(sha256_of(folder / "image.tar"))


def public_sources(debs: Sequence[Path], suite: str) -> str:
    """Returns a sources.list for Debian's own servers, whose address is in the examples of apt's package."""
    apt = next(deb for deb in debs if deb.name.startswith("apt_"))
    script = 'dpkg-deb --fsys-tarfile "$0" | tar -xO --wildcards "*/examples/*sources*" || true'
    found = re.search(r"http://\S+/debian(?=\s)", run(["sh", "-c", script, apt], doing=f"read {apt.name}"))
    if not found:
        return "# Name a Debian mirror here before `apt-get update`.\n"
    places = (f" {suite}", f" {suite}-updates", f"-security {suite}-security")
    return "".join(f"deb {found[0]}{place} main\n" for place in places)


def import_tree(engine: Engine, tree: Path, name: str, arch: Arch) -> None:
    changes = [f"ENV PATH={PATH}", 'CMD ["bash"]', f"LABEL {LABEL}=1"]
    flags = [f"--platform=linux/{arch}", *(f"--change={change}" for change in changes)]
    engine.docker("import", *flags, str(tree), name, doing=f"import {name}")


def write_tree(output: Path, debs: Sequence[Path], files: Mapping[str, str | Path]) -> None:
    """Writes a tar of the packages' contents, with /usr merged and none of their scripts run."""

    def contents(deb: Path) -> Path:
        script = 'dpkg-deb --fsys-tarfile "$0" > "$0.tar"'
        run(["sh", "-c", script, deb], doing=f"unpack {deb.name}")
        return deb.with_name(f"{deb.name}.tar")

    with tarfile.open(output, "w") as tree, ThreadPoolExecutor() as pool:
        seen: set[str] = set()
        for path in pool.map(contents, debs):
            with tarfile.open(path) as package:
                for member in package:
                    member.name = _merged(member.name)
                    if member.name in seen or not _wanted(member):
                        continue
                    seen.add(member.name)
                    member.linkname = _merged(member.linkname) if member.islnk() else member.linkname
                    tree.addfile(member, package.extractfile(member) if member.isfile() else None)
            path.unlink()
        for folder in _MERGED:
            if f"usr/{folder}" in seen:
                link = tarfile.TarInfo(folder)
                link.type, link.linkname = tarfile.SYMTYPE, f"usr/{folder}"
                tree.addfile(link)
        for name, content in files.items():
            data = content.read_bytes() if isinstance(content, Path) else content.encode()
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755 if data.startswith(b"#!") else 0o644
            tree.addfile(member, io.BytesIO(data))


def _merged(name: str) -> str:
    name = name.removeprefix("./")
    return f"usr/{name}" if name.partition("/")[0] in _MERGED else name


def _wanted(member: tarfile.TarInfo) -> bool:
    if member.name == "." or (member.issym() and member.name.removeprefix("usr/") in _MERGED):
        return False
    return not (member.name.startswith(_LEFT_OUT) and not member.isdir())
