"""How apt inside a build reaches this machine's mirror: by secret mounts, so that no layer holds it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from builder.address import Address
from builder.errors import BadInput, CannotRun, DiskError, NetworkError
from builder.host import apt_settings
from builder.host.apt_settings import MIRROR, NO_MIRROR, SECURITY_ADVICE, debian_sources
from builder.http import Tls
from builder.spec.fields import Arch

APT_SECRETS = {
    "apt-config": "/etc/apt/apt.conf.d/99mirror",
    "apt-sources": "/run/secrets/apt-sources.list",
    "apt-auth": "/etc/apt/auth.conf.d/mirror.conf",
    "apt-ca": "/run/secrets/apt-ca.crt",
}
"""Each secret's id, and where a RUN step mounts it with mode 0444. All are optional."""

_DEBIAN = ("bookworm", "trixie", "forky")
_UBUNTU = {"20.04": "focal", "22.04": "jammy", "24.04": "noble", "26.04": "resolute"}
_UBUNTU_MIRRORS = {"amd64": "GPUBAKE_UBUNTU_MIRROR", "arm64": "GPUBAKE_UBUNTU_PORTS_MIRROR"}
_CARRIED_OVER = re.compile(r"acquire::(check-valid-until|check-date|forceipv[46]|https::(.+::)?verify-\w+)")
_FETCH_FAILED = re.compile(r"Failed to fetch|index files failed|is not signed|not have a Release file")
_AUTH = Path("/etc/apt/auth.conf")


@dataclass(frozen=True)
class AptAccess:
    secrets: dict[str, bytes] = field(repr=False)
    on_loopback: bool
    """Whether the build must share this machine's network."""


def suite_of(reference: str, facts: dict[str, str]) -> str | None:
    """Returns a base's Debian or Ubuntu release: from the facts of a probe, or else from its name."""
    if facts:
        known = facts.get("system") == "debian" or facts.get("suite") in _UBUNTU.values()
        return facts["suite"] or None if known else None
    by_number = (name for number, name in _UBUNTU.items() if re.search(f"ubuntu[:-]?{number}", reference))
    return next((name for name in (*_DEBIAN, *_UBUNTU.values()) if name in reference), next(by_number, None))


@contextmanager
def apt_access(suite: str | None, arch: Arch, *, reaches_loopback: Callable[[], bool]) -> Iterator[AptAccess]:
    """Yields what a build's apt needs. Without `suite`, the base's release, the base keeps its own sources.

    A mirror that is a folder is served on the loopback interface meanwhile. If apt fails to fetch within
    the block, the error says what to set.
    """
    ubuntu = suite in _UBUNTU.values()
    variable = _UBUNTU_MIRRORS[arch] if ubuntu else MIRROR
    sources = [] if not suite else _ubuntu_sources(suite, variable) if ubuntu else debian_sources(suite)
    with ExitStack() as servers:
        served = {mirror: servers.enter_context(_served(mirror)) for mirror in dict(sources)}
        sources = [(served[mirror], name) for mirror, name in sources]
        settings = apt_settings.host_settings()
        proxies = apt_settings.proxy_settings(settings, [mirror for mirror, _ in sources])
        on_loopback = any(each and each.is_loopback for each in (*dict(sources), *proxies.values()))
        if on_loopback and not reaches_loopback():
            raise BadInput(
                "apt's mirror or proxy is on this machine's disk or loopback, out of this builder's reach",
                ways_out=[
                    f"set {variable} and the proxy to addresses that it can reach",
                    f"set {variable}={NO_MIRROR} for the base's own sources",
                ],
            )
        components = "main restricted universe multiverse" if ubuntu else "main"
        lines = "".join(apt_settings.source_line(*source, components) for source in sources)
        try:
            yield AptAccess(_secrets(lines, settings, apt_settings.proxy_lines(proxies)), on_loopback)
        except CannotRun as error:
            if isinstance(error, DiskError) or not any(map(_FETCH_FAILED.search, error.details)):
                raise
            ways_out = [f"set {variable} to a mirror of {suite} for {arch}"] if suite else []
            ways_out += [f"to `{NO_MIRROR}` for the base's own sources"] if sources else ["set http_proxy"]
            ways_out += [SECURITY_ADVICE] if sources and not ubuntu else []
            raise NetworkError(error.message, details=error.details, ways_out=ways_out) from None


def _secrets(sources: str, settings: dict[str, str], config: str) -> dict[str, bytes]:
    config += "".join(
        f'{key} "{value}";\n' for key, value in settings.items() if _CARRIED_OVER.fullmatch(key)
    )
    config += f'Acquire::https::CaInfo "{APT_SECRETS["apt-ca"]}";\n'
    named = (Path(value) for key, value in settings.items() if key.endswith("::cainfo"))
    secrets = {"apt-ca": Tls.default(*(path for path in named if os.access(path, os.R_OK))).bundle()}
    if sources:
        secrets["apt-sources"] = sources.encode()
        config += 'Acquire::Languages "none";\n'  # Mirrors often leave the translations out.
        config += f'Dir::Etc::sourcelist "{APT_SECRETS["apt-sources"]}";\nDir::Etc::sourceparts "-";\n'
    files = [_AUTH, *sorted(_AUTH.with_suffix(".conf.d").glob("*.conf"))]
    if logins := b"\n".join(map(_readable, files)).strip():
        secrets["apt-auth"] = logins + b"\n"
    return secrets | {"apt-config": config.encode()}


def _ubuntu_sources(suite: str, variable: str) -> list[tuple[Address, str]]:
    """Returns the named mirror's suites. By default a base keeps its sources, often NVIDIA's among them."""
    mirror = apt_settings.mirror_in(variable)
    # Ubuntu's images hold packages from -updates, whose -dev packages must match.
    return [(mirror, name) for name in (suite, f"{suite}-updates", f"{suite}-security")] if mirror else []


@contextmanager
def _served(mirror: Address) -> Iterator[Address]:
    """Yields an address that apt can fetch from. A mirror that is a folder is served on loopback."""
    if mirror.scheme != "file":
        yield mirror
        return
    from builder.engine.network import serve_folder  # Slow to import, and `render` does not need it.

    folder = Path(unquote(mirror.path))
    if not (folder / "dists").is_dir():
        ways_out = [SECURITY_ADVICE] if folder.name.endswith("-security") else []
        raise BadInput(f"the apt mirror {folder} has no folder named dists", ways_out=ways_out)
    with serve_folder(folder) as (port, _):
        yield Address("http", "127.0.0.1", port, "")


def _readable(path: Path) -> bytes:
    """Returns the file's bytes, or none if it is absent or unreadable."""
    with suppress(OSError):
        return path.read_bytes()
    return b""
