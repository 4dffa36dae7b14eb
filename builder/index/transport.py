"""Requests to indexes: their credentials, pip's certificate and proxy, and errors that name the cause."""

import hashlib
import ssl
import threading
import zipfile
import zlib
from collections.abc import Callable
from functools import cache, cached_property
from posixpath import commonpath
from typing import Any, TypeVar
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

import requests
from requests.utils import get_netrc_auth, requote_uri
from urllib3.exceptions import IncompleteRead

from builder import http
from builder.address import HIDDEN, Address
from builder.errors import NetworkError
from builder.index import settings

T = TypeVar("T")


class BadResponse(Exception):
    """A complete response that is not what was asked for. It is worth asking again."""


# A truncated or garbled body raises the error of whichever library is reading it.
_TRANSFER_ERRORS = (*http.ERRORS, BadResponse, zipfile.BadZipFile, zlib.error, EOFError)
_CHECK_PROXY = ["check pip's proxy, HTTPS_PROXY and HTTP_PROXY", "list the index in NO_PROXY"]


class IndexTransport:
    def __init__(self, *, offline: bool) -> None:
        self.offline = offline
        self._timeout = settings.timeout()
        self._known: dict[str, Address] = {}
        self._tokens: dict[str, str] = {}
        """The tokens in the indexes' paths, by their stand-ins."""
        self._adding = threading.Lock()

    def take_credentials(self, address: Address) -> str:
        """Remembers an index's credentials, and returns its URL without them."""
        url = address.url.rstrip("/") + "/"
        with self._adding:
            self._tokens = self._tokens | {new: old for old, new in reversed(_stand_ins(address).items())}
            if url not in self._known or address.login or address.query:
                self._known = self._known | {url: address}  # Other threads are reading the old one.
        return self.without_credentials(url, address)

    @property
    def has_credentials(self) -> bool:
        return any(address.has_credentials for address in self._known.values())

    def without_credentials(self, url: str, index: Address) -> str:
        """Returns a link without the credentials that the index may have copied into it.

        A token in the path gets a stand-in, which `get` replaces again.
        """
        url = _swapped(url, _stand_ins(index))
        if "@" not in url and "?" not in url:
            return url
        parts = urlsplit(url)
        ours = {pair for address in self._known.values() for pair in _pairs(address.query)}
        query = "&".join(pair for pair in parts.query.split("&") if unquote(pair) not in ours)
        own_login = self._closest(url) is not None
        netloc = parts.netloc.rpartition("@")[2] if own_login else parts.netloc
        return parts._replace(netloc=netloc, query=query).geturl()

    @cached_property
    def options(self) -> dict[str, Any]:
        """The arguments that every request to an index takes."""
        proxy = settings.proxy()
        return {
            "auth": self._authorize,
            "timeout": self._timeout,
            "verify": settings.tls(),
            "proxies": {"all": proxy.reveal()} if proxy else None,
        }

    def get(self, url: str, headers: dict[str, str]) -> requests.Response:
        """Returns a response whose body has not been read yet."""
        url = _swapped(url, self._tokens)
        return http.SESSION.get(url, headers=headers, stream=True, **self.options)

    def transfer(self, what: str, read: Callable[[], T]) -> T:
        """Returns what `read` returns, with retries. A failure becomes a NetworkError that names `what`."""
        if self.offline:
            raise NetworkError(f"{what} is not in the cache", ways_out=["run once without --offline"])
        try:
            return http.retrying(read, _TRANSFER_ERRORS)
        except _TRANSFER_ERRORS as error:
            cause, ways_out = self._explain(error)
            raise NetworkError(f"cannot read {what}: {cause}", ways_out=ways_out) from None

    def _explain(self, error: Exception) -> tuple[str, list[str]]:
        causes = http.causes(error)
        response = next((each.response for each in causes if isinstance(each, requests.HTTPError)), None)
        if response is not None:
            log_in = ["put its credentials in ~/.netrc", "in the URL in its GPUBAKE_INDEX_ variable"]
            cause = f"{urlsplit(response.url).hostname} answered {response.status_code} {response.reason}"
            return cause, {401: log_in, 403: log_in, 407: _CHECK_PROXY}.get(response.status_code, [])
        if any(isinstance(each, requests.exceptions.ProxyError) for each in causes):
            return f"the proxy failed: {http.root_cause(error)}", _CHECK_PROXY
        if any(isinstance(each, ssl.SSLCertVerificationError) for each in causes):
            return http.root_cause(error), ["name its certificate authority in PIP_CERT"]
        if any(isinstance(each, TimeoutError) for each in causes):
            return f"the server stalled for {self._timeout:g} s", ["try again", "raise GPUBAKE_HTTP_TIMEOUT"]
        if any(isinstance(each, IncompleteRead | EOFError) for each in causes):
            return "the answer was cut short", []
        return http.root_cause(error), []

    def _closest(self, url: str) -> Address | None:
        """Returns the index with credentials, on that server, whose path is most like the URL's."""
        path = urlsplit(url).path
        found = [
            address
            for index, address in self._known.items()
            if (address.login or address.query) and http.same_server(index, url)
        ]
        return max(found, key=lambda each: len(commonpath([each.path or "/", path or "/"])), default=None)

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Gives an index's credentials to its own server alone. It is called again at each redirect."""
        url = request.url or ""
        index, parts = self._closest(url), urlsplit(url)
        if index and index.login:
            request.headers["Authorization"] = http.basic(*index.login)
        elif parts.username:  # As pip does, for a link that brings its own.
            login = map(unquote_to_bytes, (parts.username, parts.password or ""))
            request.headers["Authorization"] = http.basic(*login)
        elif (pair := get_netrc_auth(url)) and self._may_use_netrc(url):
            request.headers["Authorization"] = http.basic(pair[0].encode(), pair[1].encode())
        if index and index.query and not set(_pairs(index.query)) <= set(_pairs(parts.query)):
            request.url = parts._replace(query="&".join(filter(None, [parts.query, index.query]))).geturl()
        return request

    def _may_use_netrc(self, url: str) -> bool:
        """Returns False if only netrc's `default` entry matches, and the server is none of the indexes."""
        is_index = any(http.same_server(index, url) for index in self._known)
        return is_index or get_netrc_auth(url) != get_netrc_auth("http://no.such.machine.invalid/")


@cache
def _stand_ins(index: Address) -> dict[str, str]:
    """Returns a stand-in for each spelling of each token in an index's path."""
    return {
        spelling: HIDDEN + hashlib.sha256(token.encode()).hexdigest()[:16]
        for token in index.tokens
        for spelling in (token, requote_uri(token), quote(unquote(token)))
    }


def _swapped(url: str, segments: dict[str, str]) -> str:
    """Returns the URL with whole segments of its path replaced."""
    if not segments:
        return url
    parts = url.split("/")
    start = 3 if parts[1:2] == [""] else 0  # After the host, if there is one.
    return "/".join(parts[:start] + [segments.get(each, each) for each in parts[start:]])


def _pairs(query: str) -> list[str]:
    return [unquote(pair) for pair in query.split("&") if pair]
