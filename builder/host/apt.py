"""Debian packages from this machine's own mirror, fetched and unpacked without installing anything."""

import platform
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from email.parser import HeaderParser
from pathlib import Path

from packaging.version import Version

from builder import progress
from builder.cache import store
from builder.engine import process
from builder.errors import DiskError, EngineError, NetworkError
from builder.files import cache_dir, exclusive, write_atomic
from builder.host.apt_settings import (
    SECURITY_ADVICE,
    debian_sources,
    proxy_lines,
    proxy_settings,
    source_line,
)
from builder.spec.fields import Arch

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_MIN_FREE_BYTES = 6 * 10**8
_WAYS_OUT = ("check that `apt-get update` works", "set GPUBAKE_APT_MIRROR to another mirror", SECURITY_ADVICE)


@dataclass(frozen=True)
class AptRepository:
    """apt with package lists of its own, and the machine's proxy, credentials and certificates."""

    options: tuple[str, ...]

    def newest_that_runs_here(self, packages: Iterable[str]) -> list[str]:
        """Returns `name=version` for the newest build of each package that this machine's glibc can load."""
        glibc = Version(platform.libc_ver()[1])
        names = list(packages)
        chosen: dict[str, str] = {}
        for paragraph in self.run("apt-cache", "show", *names).strip().split("\n\n"):  # Newest first.
            fields = HeaderParser().parsestr(paragraph)
            needs = re.search(r"libc6 \(>= ([\d.]+)", fields.get("Depends", ""))
            if not needs or Version(needs[1]) <= glibc:
                chosen.setdefault(fields["Package"], fields["Version"])
        if missing := [name for name in names if name not in chosen]:
            raise EngineError(f"the Debian mirror has no {', '.join(missing)} that runs on glibc {glibc}")
        return [f"{name}={chosen[name]}" for name in names]

    def download(self, packages: Iterable[str], folder: Path) -> list[Path]:
        self.run("apt-get", "download", *packages, cwd=folder)
        return sorted(folder.glob("*.deb"))

    def download_with_dependencies(self, packages: Iterable[str], folder: Path) -> list[Path]:
        (folder / "partial").mkdir()
        flags = ["--yes", "--download-only", "--no-install-recommends", f"-oDir::Cache::archives={folder}"]
        self.run("apt-get", "install", *flags, *packages)
        return sorted(folder.glob("*.deb"))

    def run(self, program: str, *arguments: str, cwd: Path | None = None) -> str:
        command, doing = [program, *self.options, "-q", *arguments], "fetch packages from the Debian mirror"
        with progress.bar(f"{program} {arguments[0]}"):
            return process.run(command, doing=doing, error=NetworkError, ways_out=_WAYS_OUT, cwd=cwd)


@contextmanager
def open_repository(suites: Sequence[str], arch: Arch, *, updates: bool = True) -> Iterator[AptRepository]:
    """Yields the given Debian releases, with fresh package lists whose signatures are checked."""
    suites = list(dict.fromkeys(suites))
    places = [each for suite in suites for each in debian_sources(suite) if updates or each[1] == suite]
    if not places or not KEYRING.exists() or not shutil.which("apt-get"):
        raise EngineError(
            "this machine has no Debian mirror to fetch packages from",
            ways_out=["install apt and debian-archive-keyring, and set GPUBAKE_APT_MIRROR"],
        )
    state = store() / "apt" / "-".join([*suites, arch])
    state.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(state).free) < _MIN_FREE_BYTES:  # On a full disk, apt stalls for minutes.
        raise DiskError(
            f"setting up needs about {_MIN_FREE_BYTES / 1e9:.1f} GB in {cache_dir()}, "
            f"and {free / 1e9:.1f} GB is free",
            ways_out=["free some space", "set GPUBAKE_CACHE_DIR to a larger disk"],
        )
    # The source list may hold the mirror's password, so it lives only in a private temporary folder.
    with exclusive(state / "lock", "the package lists"), tempfile.TemporaryDirectory() as private:
        sources, nothing = Path(private, "sources.list"), Path(private, "nothing")
        nothing.mkdir()
        lines = (source_line(mirror, suite, options=f"[signed-by={KEYRING}] ") for mirror, suite in places)
        write_atomic(sources, "".join(lines))
        write_atomic(state / "status", "")
        (state / "lists/partial").mkdir(parents=True, exist_ok=True)
        # A file given with -c is read after the machine's settings, so it can drop their hooks.
        settings = Path(private, "apt.conf")
        write_atomic(settings, _SETTINGS.format(arch=arch) + proxy_lines(proxy_settings(dict(places))))
        paths = {
            "Dir::Etc::sourcelist": sources,
            "Dir::Etc::sourceparts": nothing,
            "Dir::Etc::preferences": nothing / "preferences",
            "Dir::Etc::preferencesparts": nothing,
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": private,
            "Dir::Log": private,
        }
        archive = AptRepository(("-c", str(settings), *(f"-o{key}={path}" for key, path in paths.items())))
        archive.run("apt-get", "update", "--error-on=any")
        yield archive


_SETTINGS = """\
#clear APT::Update;
#clear DPkg;
#clear APT::Architectures;
#clear APT::Default-Release;
APT::Architecture "{arch}";
APT::Architectures {{ "{arch}"; }};
APT::Sandbox::User "root";
Acquire::Languages "none";
Acquire::Retries "1";
Acquire::GzipIndexes "true";
Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Cache::srcpkgcache "";
"""
