"""One package's page on an index, and the copy of it that is kept.

One target's pages list some hundred thousand files, nearly all for other platforms. So a page is kept with
its files grouped by their tags. While it stays the same, only the groups that fit are ever decoded.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import itemgetter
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
_CRC_BYTES = 4

_GROUP = msgspec.msgpack.Decoder(list[tuple[int, Entry]])


class _Body(msgspec.Struct):
    files: list[Entry]


class Page(msgspec.Struct, frozen=True):
    url: str
    """After redirects."""
    groups: dict[str, msgspec.Raw]
    """By what follows the version in their names, the files, each with its position on the page."""
    etag: str | None = None
    sha256: str = ""
    """Of the answer that it was read from."""

    def files(self, index: str, package: str, may_fit: Callable[[str], bool] | None) -> Iterator[IndexFile]:
        """`may_fit` is given what follows the version in a file's name."""
        fitting = (_GROUP.decode(group) for end, group in self.groups.items() if not may_fit or may_fit(end))
        for _, entry in sorted((each for group in fitting for each in group), key=itemgetter(0)):
            if (parsed := parse_filename(entry.filename)) and parsed[0] == package:
                yield IndexFile(index, *parsed, self.url, entry)


def read_page(http: Http, index: str, url: str, package: str) -> Page:
    """Asks the index every time, since a page can change. --offline takes the last answer."""
    address = f"{url.rstrip('/')}/{package}/"
    name = hashlib.sha256(address.encode()).hexdigest()
    path = index_cache_dir() / "pages-2" / name
    kept = _load(path)
    if http.offline and (page := kept or _load_format_1(index_cache_dir() / "pages-1" / name)):
        return page
    page = http.attempt(f"the page for {package} on the index {index}", lambda: _ask(http, address, kept))
    if page is not kept:
        data = msgspec.msgpack.encode(page)
        write_atomic(path, _crc(data) + data)
    return page


def _crc(data: bytes | memoryview) -> bytes:
    """An index may vouch for a kept page for years, so damage to it has to show."""
    return zlib.crc32(data).to_bytes(_CRC_BYTES)


def _load(path: Path) -> Page | None:
    try:
        whole = memoryview(path.read_bytes())
        crc, data = whole[:_CRC_BYTES], whole[_CRC_BYTES:]
        return msgspec.msgpack.decode(data, type=Page) if crc == _crc(data) else None
    except (OSError, msgspec.DecodeError):
        return None


def _load_format_1(path: Path) -> Page | None:
    """A line with the URL, and then the JSON."""
    try:
        url, _, body = path.read_bytes().partition(b"\n")
        return Page(url.decode(), _grouped(_json_entries(body)))
    except (OSError, ValueError, WrongAnswer):
        return None


def _ask(http: Http, url: str, kept: Page | None) -> Page:
    condition = {"If-None-Match": kept.etag} if kept and kept.etag else {}
    with http.get(url, stream=True, Accept=_ACCEPT, **condition) as response:
        if kept and response.status_code == 304:
            return kept
        if response.status_code == 404:
            return Page(response.url, {})
        response.raise_for_status()
        chunks, sha256 = _download(response)
    etag = response.headers.get("ETag")
    if kept and (kept.url, kept.etag, kept.sha256) == (response.url, etag, sha256):
        return kept
    body, is_json = b"".join(chunks), "json" in response.headers.get("Content-Type", "")
    entries = _json_entries(body) if is_json else _html_entries(body, response.url)
    return Page(response.url, _grouped(entries), etag, sha256)


def _download(response: requests.Response) -> tuple[list[bytes], str]:
    chunks, checksum, size = [], hashlib.sha256(), 0
    for chunk in response.raw.stream(_CHUNK, decode_content=True):
        if (size := size + len(chunk)) > _MAX_PAGE_BYTES:
            raise WrongAnswer(f"it is larger than the limit of {_MAX_PAGE_BYTES // 2**20} MiB")
        chunks.append(chunk)
        checksum.update(chunk)
    return chunks, checksum.hexdigest()


def _grouped(entries: list[Entry]) -> dict[str, msgspec.Raw]:
    groups = defaultdict(list)
    for numbered in enumerate(entries):
        groups[numbered[1].filename.split("-", 2)[-1]].append(numbered)
    return {end: msgspec.Raw(msgspec.msgpack.encode(group)) for end, group in groups.items()}


def _json_entries(body: bytes) -> list[Entry]:
    try:
        return msgspec.json.decode(body, type=_Body).files
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise WrongAnswer(f"the answer is not a package index's page ({error})") from None


def _html_entries(body: bytes, url: str) -> list[Entry]:
    from pypi_simple import ProjectPage, UnsupportedRepoVersionError  # Slow to import.

    try:
        packages = ProjectPage.from_html("", body, url).packages
    except UnsupportedRepoVersionError as error:
        raise WrongAnswer(str(error)) from None
    return [
        Entry(
            filename=package.filename,
            url=package.url,
            hashes=Hashes(package.digests.get("sha256", "")),
            yanked=package.is_yanked,
            requires_python=package.requires_python,
        )
        for package in packages
    ]
