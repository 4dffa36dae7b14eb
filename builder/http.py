"""The one HTTP session, its certificates and its retry policy, for every index and registry.

The session repeats a request that fails before its response begins. It cannot repeat one whose body breaks
off, since the caller is reading by then, so `retrying` applies the same policy to a whole transfer.
"""

import functools
import logging
import os
import re
import socket
import ssl
import threading
import time
import warnings
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from http.cookiejar import DefaultCookiePolicy
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH, select_proxy
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import (
    ConnectTimeoutError,
    InsecureRequestWarning,
    InvalidHeader,
    LocationParseError,
    MaxRetryError,
    NameResolutionError,
)
from urllib3.util.connection import allowed_gai_family

from builder import __version__
from builder.cache import OncePerKey
from builder.errors import BadInput, redact
from builder.proxies import parse_proxy, proxy_for

T = TypeVar("T")

CONNECTIONS = 32
"""How many requests may run at once."""
ATTEMPTS = 4
TEMPORARY_STATUSES = (408, 429, 500, 502, 503, 504)
ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)

_attempts = ContextVar("attempts", default=ATTEMPTS)


class _Retry(urllib3.Retry):
    def is_exhausted(self) -> bool:
        return len(self.history) >= _attempts.get()

    def parse_retry_after(self, retry_after: str) -> float:
        with suppress(InvalidHeader):
            return super().parse_retry_after(retry_after)
        return 0


RETRY = _Retry(
    total=None,
    allowed_methods=None,  # The only POSTs ask for a token or an upload address, which is safe to repeat.
    status_forcelist=TEMPORARY_STATUSES,
    backoff_factor=0.5,
    retry_after_max=60,
    raise_on_status=False,
)


@contextmanager
def limit_attempts(attempts: int) -> Iterator[None]:
    """Lowers the number of attempts within the block, for a caller that has a fallback."""
    token = _attempts.set(attempts)
    try:
        yield
    finally:
        _attempts.reset(token)


def retrying(transfer: Callable[[], T], errors: tuple[type[Exception], ...] = ERRORS) -> T:
    """Runs `transfer`, and repeats it after any of `errors`. The last attempt's error is raised."""
    retry = RETRY
    while True:
        try:
            return transfer()
        except errors as error:
            session_gave_up = any(isinstance(c, MaxRetryError | requests.HTTPError) for c in causes(error))
            if session_gave_up or len(retry.history) + 1 >= _attempts.get():
                raise
        retry = retry.increment()
        retry.sleep()


def causes(error: BaseException) -> list[BaseException]:
    """Returns the error and its chain of causes, outermost first."""
    inner = error.__cause__ or error.__context__
    return [error, *(causes(inner) if inner else [])]


def root_cause(error: BaseException) -> str:
    """Returns the innermost message. Outer errors quote the URL, whose query may be a credential."""
    innermost = causes(error)[-1]
    innermost = next((each for each in innermost.args if isinstance(each, OSError)), innermost)
    return getattr(innermost, "strerror", None) or str(innermost)


def basic(user: bytes, password: bytes) -> str:
    """Returns the value of an Authorization header."""
    return "Basic " + b64encode(user + b":" + password).decode()


def same_server(trusted: str, url: str) -> bool:
    """Returns whether credentials for `trusted` may go to `url`: it has that origin, or adds TLS to it."""
    with suppress(ValueError):
        return not SESSION.should_strip_auth(trusted, url)  # type: ignore[no-untyped-call]
    return False


@dataclass(frozen=True)
class Tls:
    """The authorities and the client certificate of a request, passed as its `verify`."""

    only: Path | None = None
    """A file or folder of authorities that replaces the system's and certifi's."""
    also: tuple[Path, ...] = ()
    client: tuple[Path, Path | None] | None = None
    """A certificate to present, and its key if that is in another file."""
    unverified: frozenset[str] = frozenset()
    """Servers, as HOST or HOST:PORT, whose certificate is not checked."""

    @classmethod
    def default(cls, *also: Path, client: tuple[Path, Path | None] | None = None) -> "Tls":
        named = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        return cls(also=(*also, Path(named)) if named else also, client=client)

    def bundle(self) -> bytes:
        """Returns the authorities as PEM, each once: BuildKit refuses a secret of over 500 KiB."""
        system = ssl.get_default_verify_paths().cafile
        defaults = [Path(each) for each in (system, DEFAULT_CA_BUNDLE_PATH) if each]
        paths = [*([self.only] if self.only else defaults), *self.also]
        return b"".join(dict.fromkeys(block + b"\n" for path in paths for block in _certificates(path)))


def _certificates(path: Path) -> Iterable[bytes]:
    with _reading_certificate(path):
        files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
        text = b"\n".join(file.read_bytes() for file in files).replace(b"\r", b"")
    return re.findall(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", text)


@contextmanager
def _reading_certificate(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot use the certificate {path}: {error.strerror}") from None


@functools.cache
def _tls_context(tls: Tls, verify: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not tls.only:
        context.load_default_certs()
    for path in (tls.only or Path(DEFAULT_CA_BUNDLE_PATH), *tls.also):
        with _reading_certificate(path):
            context.load_verify_locations(**{"capath" if path.is_dir() else "cafile": str(path)})
    if tls.client:
        with _reading_certificate(tls.client[0]):
            context.load_cert_chain(*tls.client, password="")  # Without one, OpenSSL would prompt for it.
    if not verify:
        warnings.simplefilter("ignore", InsecureRequestWarning)  # The user has asked for it.
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


@functools.lru_cache(maxsize=1)
def _lookups(second: int) -> OncePerKey:
    """Returns the name lookups that began in this second."""
    return OncePerKey()


class _Connection(HTTPConnection):
    """Shares its name lookup with the connections that open in the same second.

    A solve opens all its connections at once. Name servers drop part of such a burst, at 5 s for each loss.
    """

    def _new_conn(self) -> socket.socket:
        name = self._dns_host
        look_up = functools.partial(socket.getaddrinfo, name, None, allowed_gai_family(), socket.SOCK_STREAM)
        try:
            found = _lookups(int(time.monotonic())).get(name, look_up)
        except socket.gaierror as error:
            raise NameResolutionError(self.host, self, error) from error
        except UnicodeError:
            raise LocationParseError(name) from None
        *others, last = (str(address[0]) for *_, address in found)
        try:
            for address in others:
                self.host = address
                with suppress(ConnectTimeoutError):  # Its subclass is raised for a refusal.
                    return super()._new_conn()
            self.host = last
            return super()._new_conn()
        finally:
            self.host = name  # TLS checks the certificate against the name.


class _TlsConnection(_Connection, HTTPSConnection):
    pass


_CONNECTION_CLASSES = {HTTPConnection: _Connection, HTTPSConnection: _TlsConnection}


class _Adapter(HTTPAdapter):
    """Chooses the proxy for each hop, and loads each CA bundle once and not for each connection."""

    _loading = threading.Lock()

    def send(self, request: requests.PreparedRequest, *arguments: Any, **options: Any) -> requests.Response:
        url = request.url or ""
        proxy = select_proxy(url, options.get("proxies") or {})
        if proxy is None and (address := proxy_for(url)):
            proxy = address.reveal()
        options["proxies"] = {"all": proxy} if proxy else {}
        return super().send(request, *arguments, **options)

    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)
        pool.ConnectionCls = _CONNECTION_CLASSES.get(pool.ConnectionCls, pool.ConnectionCls)
        return pool

    def proxy_headers(self, proxy: str) -> dict[str, str]:
        login = parse_proxy(proxy, "the proxy").login
        return {"Proxy-Authorization": basic(*login)} if login else {}

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, _ = super().build_connection_pool_key_attributes(request, True, cert)
        if host["scheme"] != "https":
            return host, {}
        tls = verify if isinstance(verify, Tls) else Tls.default()
        checked = not tls.unverified & {host["host"], f"{host['host']}:{host['port'] or 443}"}
        with self._loading:
            context = _tls_context(tls, checked)
        return host, {"ssl_context": context, "cert_reqs": "CERT_REQUIRED" if checked else "CERT_NONE"}

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """Does nothing: the pool's TLS context verifies the server."""


class _Session(requests.Session):
    """After a redirect, a request's `auth` is called again and decides by the new URL what to send."""

    _auth: "WeakKeyDictionary[requests.PreparedRequest, Any]" = WeakKeyDictionary()

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        prepared = super().prepare_request(request)
        self._auth[prepared] = request.auth
        return prepared

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        prepared_request.headers.pop("Authorization", None)
        self._auth[prepared_request] = auth = self._auth.get(response.request)
        if callable(auth):
            auth(prepared_request)

    def rebuild_proxies(self, prepared_request: requests.PreparedRequest, proxies: Any) -> Any:
        return proxies

    def get_redirect_target(self, resp: requests.Response) -> str | None:
        with suppress(ValueError):
            target: str | None = super().get_redirect_target(resp)
            if urlsplit(target or "").port != 0:
                return target
        raise requests.exceptions.InvalidURL("it redirects to something that is not a URL")


def _hide_queries(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


SESSION = _Session()
"""Holds no credentials, and takes none from ~/.netrc. Each request brings its own."""
SESSION.trust_env = False
SESSION.headers["User-Agent"] = f"gpubake/{__version__}"
# Harbor takes a client that returns its cookie for a browser, and asks it for a CSRF token.
SESSION.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
for _scheme in ("http://", "https://"):
    SESSION.mount(_scheme, _Adapter(pool_maxsize=CONNECTIONS + 1, max_retries=RETRY))
for _name in ("urllib3.connectionpool", "urllib3.util.retry"):  # They log each URL that they ask for.
    logging.getLogger(_name).addFilter(_hide_queries)
