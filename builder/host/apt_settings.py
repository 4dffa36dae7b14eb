"""The mirrors and proxies that apt on this machine is set up with."""

import functools
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from builder import proxies
from builder.address import Address, url_or_folder
from builder.errors import BadInput
from builder.files import read_text

MIRROR = "GPUBAKE_APT_MIRROR"
SECURITY_MIRROR = "GPUBAKE_APT_SECURITY_MIRROR"
NO_MIRROR = "none"
SECURITY_ADVICE = (
    f"set {SECURITY_MIRROR} to a mirror of Debian's security archive, "
    f"or to `{NO_MIRROR}` if neither your mirror nor your base has updates"
)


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
    if not shutil.which("apt-get"):
        return ()
    query = ["indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)", "Component: main"]
    listed = subprocess.run(["apt-get", *query], capture_output=True, text=True, errors="replace").stdout
    found = []
    for uri, _, suite in dict.fromkeys(line.rpartition(" ") for line in listed.splitlines()):
        with suppress(BadInput, IndexError):  # Such as cdrom: and s3:, which need more than apt.
            if uri.startswith("mirror+file:"):  # As Debian's cloud images have it: a list of mirrors.
                mirrors = read_text(Path(uri.removeprefix("mirror+file:").rstrip("/")))
                uri = re.findall(r"(?m)^[^#\s]\S*", mirrors)[0]
            found.append((_parse_mirror(uri, "apt's source"), suite))
    return tuple(found)


def mirror_in(variable: str) -> Address | None:
    text = os.environ.get(variable, "").strip()
    return _parse_mirror(text, variable) if text not in ("", NO_MIRROR) else None


def debian_mirror() -> Address | None:
    """Returns the address of this machine's Debian mirror."""
    if os.environ.get(MIRROR, "").strip():
        return mirror_in(MIRROR)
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
    configured = () if mirror_in(MIRROR) else configured_sources()
    own = (each for each, name in configured if name in (f"{host_suite()}-security", "stable-security"))
    beside = mirror.with_path(f"{mirror.path or '/debian'}-security")
    security = mirror_in(SECURITY_MIRROR) or next(own, beside)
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


def host_settings() -> dict[str, str]:
    """Returns apt's Acquire settings on this machine. Keys are in lower case, as apt ignores case."""
    with suppress(OSError):
        dump = ["apt-config", "dump", "--no-empty", "--format", "%f=%v%n", "Acquire"]
        lines = subprocess.run(dump, capture_output=True, text=True, errors="replace").stdout.splitlines()
        return {key.lower(): value for key, _, value in (line.partition("=") for line in lines)}
    return {}


def proxy_settings(settings: Mapping[str, str], mirrors: Iterable[Address]) -> dict[str, Address | None]:
    """Returns proxies by apt's keys, from apt's settings or the environment. None stands for DIRECT."""
    found: dict[str, Address | None] = {
        key: None if value.lower() in ("direct", "false") else proxies.parse_proxy(value, f"apt's {key}")
        for key, value in settings.items()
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
