"""The certificates that a connection trusts and presents."""

import functools
import os
import re
import ssl
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from requests.utils import DEFAULT_CA_BUNDLE_PATH
from urllib3.exceptions import InsecureRequestWarning

from builder.errors import BadInput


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
def tls_context(tls: Tls, verify: bool) -> ssl.SSLContext:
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
