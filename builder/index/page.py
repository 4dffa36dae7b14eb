"""One package's page on an index, and the copy of it that is kept.

One target's pages list some hundred thousand files. So they are decoded by msgspec, and an entry gets no
further attention until its tags are known to fit.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import requests

from builder.files import write_atomic
from builder.index.http import Http, WrongAnswer
from builder.index.listing import Entry, Hashes, IndexFile, parse_filename
from builder.index.settings import index_cache_dir

_ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"
_MAX_PAGE_BYTES = 256 * 2**20
_CHUNK = 2**18

_Answer = tuple[str, list[Entry]]
"""Where the page was found, after redirects, and what it lists."""


class _Body(msgspec.Struct):
    files: list[Entry]


@dataclass(frozen=True)
class Page:
    index: str
    package: str
    url: str
    entries: list[Entry]

    def files(self, may_fit: Callable[[str], bool] | None = None) -> Iterator[IndexFile]:
        """`may_fit` is given what follows the version in a wheel's name, and spares parsing the others."""
        entries = self.entries
        if may_fit:
            entries = [entry for entry in entries if may_fit(entry.filename.split("-", 2)[-1])]
        for entry in entries:
            if (parsed := parse_filename(entry.filename)) and parsed[0] == self.package:
                yield IndexFile(self.index, *parsed, self.url, entry)


def read_page(http: Http, index: str, url: str, package: str) -> Page:
    """Asks the index every time, since a page can change. The last answer is kept, for --offline too."""
    address = f"{url.rstrip('/')}/{package}/"
    kept = _Kept(index_cache_dir() / "pages-1" / hashlib.sha256(address.encode()).hexdigest())
    what = f"the page for {package} on the index {index}"
    answer = kept.read() if http.offline else None
    return Page(
        index, package, *(answer or http.attempt(what, lambda: _ask(http, address, kept, kept.etag())))
    )


@dataclass(frozen=True)
class _Kept:
    """A line with the page's URL, then its JSON. If it had an ETag, that and a CRC follow the URL."""

    path: Path

    def etag(self) -> str | None:
        try:
            with self.path.open("rb") as file:
                return file.readline(2**16).split(b"\t")[1].decode("ascii")
        except (OSError, IndexError, ValueError):
            return None

    def read(self) -> _Answer | None:
        try:
            header, _, body = self.path.read_bytes().partition(b"\n")
            url, *stamps = header.decode().split("\t")
            return None if stamps and stamps[-1] != _crc(url, body) else (url, _entries(body))
        except (OSError, ValueError, WrongAnswer):
            return None

    def write(self, url: str, etag: str | None, body: bytearray) -> None:
        """Uses up `body`. An index may vouch for this copy for years, so damage to it has to show."""
        fields = [url, etag, _crc(url, body)] if etag and etag.isascii() and etag.isprintable() else [url]
        body[:0] = "\t".join(fields).encode() + b"\n"
        write_atomic(self.path, body)


def _crc(url: str, body: bytes | bytearray) -> str:
    return f"{zlib.crc32(body, zlib.crc32(url.encode())):08x}"


def _ask(http: Http, url: str, kept: _Kept, etag: str | None) -> _Answer:
    condition = {"If-None-Match": etag} if etag else {}
    with http.get(url, stream=True, Accept=_ACCEPT, **condition) as response:
        body = None if etag and response.status_code == 304 else _body(response)
    if body is None:
        return kept.read() or _ask(http, url, kept, None)
    entries = _entries(body)
    kept.write(response.url, response.headers.get("ETag") if response.ok else None, body)
    return response.url, entries


def _body(response: requests.Response) -> bytearray:
    """As JSON, whatever form it came in."""
    if response.status_code == 404:
        return bytearray(b'{"files": []}')
    response.raise_for_status()
    body = bytearray()
    for chunk in response.raw.stream(_CHUNK, decode_content=True):
        body += chunk
        if len(body) > _MAX_PAGE_BYTES:
            raise WrongAnswer(f"it is larger than the limit of {_MAX_PAGE_BYTES // 2**20} MiB")
    is_json = "json" in response.headers.get("Content-Type", "")
    return body if is_json else bytearray(_html_as_json(bytes(body), response.url))


def _entries(body: bytes | bytearray) -> list[Entry]:
    try:
        return msgspec.json.decode(body, type=_Body).files
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise WrongAnswer(f"the answer is not a package index's page ({error})") from None


def _html_as_json(body: bytes, url: str) -> bytes:
    from pypi_simple import ProjectPage, UnsupportedRepoVersionError  # Slow to import.

    try:
        packages = ProjectPage.from_html("", body, url).packages
    except UnsupportedRepoVersionError as error:
        raise WrongAnswer(str(error)) from None
    entries = [
        Entry(
            filename=package.filename,
            url=package.url,
            hashes=Hashes(package.digests.get("sha256", "")),
            yanked=package.is_yanked,
            requires_python=package.requires_python,
        )
        for package in packages
    ]
    return msgspec.json.encode(_Body(entries))
