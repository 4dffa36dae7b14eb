"""The proxies that the environment names, read as curl and pip read them."""

import os
import re
from urllib.parse import urlsplit

from requests.utils import should_bypass_proxies

from builder.address import Address, is_loopback

SCHEMES = ("http", "https", "all")


def parse_proxy(text: str, where: str) -> Address:
    """Reads a proxy's address, whose scheme may be left out."""
    has_scheme = re.match(r"\s*\w+://", text)
    schemes = ("http", "https", "socks4", "socks4a", "socks5", "socks5h")
    return Address.parse(text if has_scheme else f"http://{text.strip()}", where, schemes)


def environment_proxy(scheme: str) -> Address | None:
    """Returns the proxy in SCHEME_proxy, spelled in lower or else upper case."""
    name = _variable(scheme)
    return parse_proxy(os.environ[name], name) if os.environ.get(name, "").strip() else None


def no_proxy() -> list[str]:
    return (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").replace(",", " ").split()


def is_exempt(url: str) -> bool:
    """Returns whether no_proxy covers the URL."""
    named = {"*", urlsplit(url).netloc} & set(no_proxy())  # requests misses * in a list, and IP:PORT.
    return bool(named) or should_bypass_proxies(url, no_proxy=None)


def proxy_for(url: str) -> Address | None:
    """Returns the environment's proxy for a URL. A remote proxy is never used for a loopback address."""
    if not any(map(_variable, SCHEMES)):
        return None
    parts = urlsplit(url)
    if is_exempt(url):
        return None
    proxy = environment_proxy(parts.scheme) or environment_proxy("all")
    return None if proxy and is_loopback(parts.hostname or "") and not proxy.is_loopback else proxy


def _variable(scheme: str) -> str:
    return next((name for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY") if name in os.environ), "")
