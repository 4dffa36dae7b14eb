"""The mirrors and proxies that apt on this machine is set up with, and how apt inside a build gets them.

A build gets them by secret mounts, so that no layer holds them.
"""

import functools
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from builder import proxies
from builder.address import Address, url_or_folder
from builder.errors import BadInput, CannotRun, DiskError, NetworkError
from builder.files import read_text
from builder.http import Tls
from builder.spec.fields import Arch

MIRROR = "GPUBAKE_APT_MIRROR"
SECURITY_MIRROR = "GPUBAKE_APT_SECURITY_MIRROR"
NO_MIRROR = "none"
SECURITY_ADVICE = (
    f"set {SECURITY_MIRROR} to a mirror of Debian's security archive, "
    f"or to `{NO_MIRROR}` if neither your mirror nor your base has updates"
)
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


def host_suite() -> str | None:
    """Returns the code name of this machine's Debian release, or None on any other system."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    return release.get("VERSION_CODENAME") if release["ID"] == "debian" and shutil.which("apt-get") else None


@functools.cache
def configured_sources() -> tuple[tuple[Address, str], ...]:
    """Returns the address and suite of each of apt's `main` sources that a container's apt can use too."""
    query = ["indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)", "Component: main"]
    found = []
    for uri, _, suite in dict.fromkeys(line.rpartition(" ") for line in _ask("apt-get", *query)):
        with suppress(BadInput, IndexError):  # Such as cdrom: and s3:, which need more than apt.
            if uri.startswith("mirror+file:"):  # As Debian's cloud images have it: a list of mirrors.
                mirrors = read_text(Path(uri.removeprefix("mirror+file:").rstrip("/")))
                uri = re.findall(r"(?m)^[^#\s]\S*", mirrors)[0]
            found.append((_parse_mirror(uri, "apt's source"), suite))
    return tuple(found)


def _mirror_in(variable: str) -> Address | None:
    text = os.environ.get(variable, "").strip()
    return _parse_mirror(text, variable) if text not in ("", NO_MIRROR) else None


def debian_mirror() -> Address | None:
    """Returns the address of this machine's Debian mirror."""
    if os.environ.get(MIRROR, "").strip():
        return _mirror_in(MIRROR)
    suites = (host_suite(), "stable") if host_suite() else ()
    found = [(address, suite) for address, suite in configured_sources() if suite in suites]
    # Vendors' repositories use Debian's suite names too, and above all `stable`.
    likely = [address for address, _ in found if address.path.endswith("/debian")]
    updated = {str(address) for address, suite in configured_sources() if suite.endswith("-updates")}
    ranked = [*likely, *(address for address, suite in found if suite != "stable" or str(address) in updated)]
    return min(ranked, key=lambda each: (str(each) not in updated, each.path != "/debian"), default=None)


def debian_sources(suite: str) -> list[tuple[Address, str]]:
    """Returns the mirror and name of each suite that Debian makes its image from, or [] with no mirror.

    The image holds updated libraries, and apt can install a -dev package only in its library's version.
    """
    mirror = debian_mirror()
    if mirror is None:
        return []
    if os.environ.get(SECURITY_MIRROR, "").strip() == NO_MIRROR:
        return [(mirror, suite)]
    configured = () if _mirror_in(MIRROR) else configured_sources()
    own = (each for each, name in configured if name in (f"{host_suite()}-security", "stable-security"))
    beside = mirror.with_path(f"{mirror.path or '/debian'}-security")
    security = _mirror_in(SECURITY_MIRROR) or next(own, beside)
    return [(mirror, suite), (mirror, f"{suite}-updates"), (security, f"{suite}-security")]


def _parse_mirror(text: str, where: str) -> Address:
    found = url_or_folder(re.sub(r"^copy:", "file:", text), where)
    if isinstance(found, str):
        if not found.startswith("/"):
            raise BadInput(f"{where} is neither an http(s) URL nor an absolute path")
        return Address("file", "", None, quote(found.rstrip("/")))
    if found.query:
        raise BadInput(f"{where} has a query, which apt cannot send", ways_out=["use USER:PASSWORD@HOST"])
    return found.with_path(found.path.rstrip("/").replace(" ", "%20"))


def source_line(address: Address, suite: str, components: str = "main", options: str = "") -> str:
    """Returns a line for sources.list, credentials included."""
    login, at, rest = address.reveal().partition("@") if address.login else ("", "", address.url)
    # apt decodes the line once as it splits it into words, and the login again as it reads the URL.
    return f"deb {options}{login.replace('%', '%25')}{at}{rest} {suite} {components}\n"


def _host_settings() -> dict[str, str]:
    """Returns apt's Acquire settings on this machine. Keys are in lower case, as apt ignores case."""
    lines = _ask("apt-config", "dump", "--no-empty", "--format", "%f=%v%n", "Acquire")
    return {key.lower(): value for key, _, value in (line.partition("=") for line in lines)}


def _ask(*command: str) -> list[str]:
    """Returns the lines that one of apt's programs prints, or none on a machine without apt."""
    with suppress(OSError):
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.splitlines()
    return []


def proxy_settings(mirrors: Iterable[Address]) -> dict[str, Address | None]:
    """Returns proxies by apt's keys, from apt's settings or the environment. None stands for DIRECT."""
    found: dict[str, Address | None] = {
        key: None if value.lower() in ("direct", "false") else proxies.parse_proxy(value, f"apt's {key}")
        for key, value in _host_settings().items()
        if re.fullmatch(r"acquire::https?::proxy(::.+)?", key)
    }
    for scheme in ("http", "https"):
        if proxy := proxies.environment_proxy(scheme):
            found.setdefault(f"acquire::{scheme}::proxy", proxy)
    far = not any(proxy and proxy.is_loopback for proxy in found.values())
    direct = [each.host for each in mirrors if (each.is_loopback and far) or proxies.is_exempt(str(each))]
    # apt in a build has no no_proxy variable, and takes only whole host names here.
    for host in (*direct, *proxies.no_proxy()) if found else ():
        if re.fullmatch(r"\w[\w.-]*", host):
            found |= {f"acquire::{scheme}::proxy::{host}": None for scheme in ("http", "https")}
    return found


def proxy_lines(found: Mapping[str, Address | None]) -> str:
    """Returns proxies as lines of apt.conf, credentials included."""
    return "".join(f'{key} "{proxy.reveal() if proxy else "DIRECT"}";\n' for key, proxy in found.items())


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
    sources = debian_sources(suite) if suite and not ubuntu else []
    # Unless a mirror is named, Ubuntu keeps its sources, often NVIDIA's among them.
    if ubuntu and (named := _mirror_in(variable)):  # Its images hold updates too.
        sources = [(named, f"{suite}{part}") for part in ("", "-updates", "-security")]
    with ExitStack() as servers:
        served = {mirror: _served(mirror, servers) for mirror in dict(sources)}
        through = proxy_settings(served.values())
        on_loopback = any(each and each.is_loopback for each in (*served.values(), *through.values()))
        if on_loopback and not reaches_loopback():
            raise BadInput(
                "apt's mirror or proxy is on this machine's disk or loopback, out of this builder's reach",
                ways_out=[
                    f"set {variable} and the proxy to addresses that it can reach",
                    f"set {variable}={NO_MIRROR} for the base's own sources",
                ],
            )
        components = "main restricted universe multiverse" if ubuntu else "main"
        lines = "".join(source_line(served[mirror], name, components) for mirror, name in sources)
        try:
            yield AptAccess(_secrets(lines, proxy_lines(through)), on_loopback)
        except CannotRun as error:
            if isinstance(error, DiskError) or not any(map(_FETCH_FAILED.search, error.details)):
                raise
            ways_out = [f"set {variable} to a mirror of {suite} for {arch}"] if suite else []
            ways_out += [f"to `{NO_MIRROR}` for the base's own sources"] if sources else ["set http_proxy"]
            ways_out += [SECURITY_ADVICE] if sources and not ubuntu else []
            raise NetworkError(error.message, details=error.details, ways_out=ways_out) from None


def _secrets(sources: str, config: str) -> dict[str, bytes]:
    settings = _host_settings()
    config += "".join(f'{key} "{settings[key]}";\n' for key in filter(_CARRIED_OVER.fullmatch, settings))
    config += f'Acquire::https::CaInfo "{APT_SECRETS["apt-ca"]}";\n'
    named = (Path(value) for key, value in settings.items() if key.endswith("::cainfo"))
    secrets = {"apt-ca": Tls.default(*(path for path in named if os.access(path, os.R_OK))).bundle()}
    if sources:
        secrets["apt-sources"] = sources.encode()
        config += 'Acquire::Languages "none";\n'  # Mirrors often leave the translations out.
        config += f'Dir::Etc::sourcelist "{APT_SECRETS["apt-sources"]}";\nDir::Etc::sourceparts "-";\n'
    files = [_AUTH, *sorted(_AUTH.with_suffix(".conf.d").glob("*.conf"))]
    readable = (path for path in files if os.access(path, os.R_OK) and path.is_file())
    if logins := b"\n".join(path.read_bytes() for path in readable).strip():
        secrets["apt-auth"] = logins + b"\n"
    return secrets | {"apt-config": config.encode()}


def _served(mirror: Address, servers: ExitStack) -> Address:
    """Returns an address that apt can fetch from. A mirror that is a folder is served on loopback."""
    if mirror.scheme != "file":
        return mirror
    from builder.engine.network import serve_folder  # Slow to import, and `render` does not need it.

    folder = Path(unquote(mirror.path))
    if not (folder / "dists").is_dir():
        ways_out = [SECURITY_ADVICE] if folder.name.endswith("-security") else []
        raise BadInput(f"the apt mirror {folder} has no folder named dists", ways_out=ways_out)
    port, _ = servers.enter_context(serve_folder(folder))
    return Address("http", "127.0.0.1", port, "")
