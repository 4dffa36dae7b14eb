"""Where indexes are, and how to reach them.

Of pip's settings only the main index, the certificates, the trusted hosts and the proxy count. Its extra
indexes, find-links and constraints would change a lock unseen.
"""

import configparser
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from builder import __version__
from builder.address import HIDDEN, Address, url_or_folder
from builder.cache import Cache
from builder.errors import BadInput
from builder.files import cache_dir, read_text
from builder.spec.model import Spec
from builder.spec.stack import MAIN_INDEX
from builder.spec.target import Target

if TYPE_CHECKING:
    from builder.http import Tls


def index_variable(index: str) -> str:
    """Returns the environment variable that points an index at a mirror."""
    return "GPUBAKE_INDEX_" + re.sub(r"\W", "_", index).upper()


def mirror(index: str) -> Address | str | None:
    """Returns the address or folder in an index's variable."""
    text = os.environ.get(index_variable(index), "").strip()
    return url_or_folder(text, index_variable(index)) if text else None


def main_index() -> Address | str:
    """Returns its address or folder."""
    return mirror("pypi") or url_or_folder(
        _pip_setting("index-url") or default_index_url(), "pip's index-url"
    )


def location(spec: Spec, target: Target, index: str) -> Address | Path:
    """Returns an index's address or folder on this machine."""
    found = main_index() if index == MAIN_INDEX else mirror(index)
    if not found and index not in spec.indexes:
        raise BadInput(
            f"the index {index} is not declared",
            ways_out=["declare it under [indexes] in constraints/", f"set {index_variable(index)}"],
        )
    found = found or spec.indexes[index].address or spec.index_url(index)
    found = found.replace("{cuda}", target.cuda_tag)
    if isinstance(found, str):
        return Path(found).expanduser()
    if HIDDEN in found.tokens:
        raise BadInput(
            f"the address of the index {index} lacks a part that may be a token: {found}",
            ways_out=[f"put the whole URL in {index_variable(index)}"],
        )
    return found


def default_index_url() -> str:
    """Returns pypi-simple's default. It is cached, since importing that package adds a tenth to a solve."""
    defaults = Cache("default-index", str, root=index_cache_dir)
    if url := defaults.get(__version__):
        return url
    from pypi_simple import PYPI_SIMPLE_ENDPOINT

    defaults.put(__version__, PYPI_SIMPLE_ENDPOINT)
    return PYPI_SIMPLE_ENDPOINT


def certificate() -> Path | None:
    """Returns the CA bundle that the machine is set up with, if it is not the default one."""
    variables = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
    path = _pip_setting("cert") or next(filter(None, map(os.environ.get, variables)), None)
    return Path(path).expanduser() if path else None


def tls() -> "Tls":
    from builder.http import Tls  # It imports requests, which reading a fresh lock does not need.

    client = _pip_setting("client-cert")
    return Tls(
        only=certificate(),
        client=(Path(client).expanduser(), None) if client else None,
        unverified=frozenset((_pip_setting("trusted-host") or "").lower().split()),
    )


def proxy() -> Address | None:
    """Returns pip's proxy. HTTPS_PROXY and the like apply when there is none."""
    from builder.proxies import parse_proxy  # It imports requests too.

    text = _pip_setting("proxy")
    return parse_proxy(text, "pip's proxy") if text else None


def timeout() -> float:
    """Returns how many seconds a server may stay silent."""
    text = os.environ.get("GPUBAKE_HTTP_TIMEOUT") or "30"
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise BadInput(f"GPUBAKE_HTTP_TIMEOUT is {text!r}, and must be a number of seconds")
    return float(text)


def index_cache_dir() -> Path:
    return Path(os.environ.get("GPUBAKE_INDEX_CACHE_DIR") or cache_dir())


def _pip_setting(key: str) -> str | None:
    if value := os.environ.get("PIP_" + key.upper().replace("-", "_")):
        return value
    parser = _PipSettings(strict=False)
    for path in filter(Path.is_file, _pip_files()):
        try:
            parser.read_string(read_text(path, errors="replace"))
        except configparser.Error:
            # The parser's own message quotes the line, which may hold a password.
            raise BadInput(f"pip's settings in {path} cannot be parsed") from None
    return parser.get("install", key, fallback=None) or parser.get("global", key, fallback=None)


class _PipSettings(configparser.RawConfigParser):
    def optionxform(self, optionstr: str) -> str:
        """Returns a key's one spelling, so that a later file's index_url overrides an index-url."""
        return optionstr.lower().replace("_", "-").removeprefix("--")


def _pip_files() -> list[Path]:
    """Returns pip's configuration files. A later file overrides an earlier one."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    folders = [*platformdirs.site_config_dir("pip", multipath=True).split(os.pathsep), "/etc"]
    if not (named and Path(named).exists()):
        folders += ["~/.pip", "~/.config/pip", platformdirs.user_config_dir("pip")]
    files = [Path(folder).expanduser() / "pip.conf" for folder in (*folders, sys.prefix)]
    return [*files, Path(named)] if named else files
