"""One package's page on an index, and its copy in the cache.

One target's pages list some hundred thousand files, and a solve seldom looks past the newest few. So a page
is cached with its files grouped by release. While it stays the same, only the releases reached are decoded.
"""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from urllib.parse import unquote, urlsplit

import msgspec
import requests
from msgspec.structs import replace
from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.address import Address
from builder.index.listing import (
    Hashes,
    IndexFile,
    PackedCache,
    PageEntry,
    parse_filename,
    public_version,
    version_text,
)
from builder.index.settings import index_cache_dir
from builder.index.transport import BadResponse, IndexTransport

log = logging.getLogger(__name__)

_ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"
_MAX_PAGE_BYTES = 256 * 2**20
_CHUNK = 2**18
_NO_PAGE = "the answer is not a package index's page"
_HEADING = re.compile(rb"<(?:title|h1)[^<>]*>([^<]*)", re.IGNORECASE)
_ASKS_OR_LEADS_ON = re.compile(rb"<(?:form|input|script|iframe)\b|http-equiv=.?refresh", re.IGNORECASE)

_RELEASE = msgspec.msgpack.Decoder(list[PageEntry])


class _Meta(msgspec.Struct, frozen=True, rename="kebab"):
    api_version: str | float = "1.0"


class _JsonPage(msgspec.Struct):
    files: list[PageEntry]
    meta: _Meta = _Meta()
    name: str | None = None


class Page(msgspec.Struct, frozen=True):
    url: str
    """After redirects."""
    encoded: list[msgspec.Raw]
    """The files of each public version, in the page's order. The newest version is first."""
    etag: str | None = None
    sha256: str = ""
    """The hash of the response that it was read from."""
    may_be_cut: bool = False

    def releases(
        self, index: str, package: str, may_fit: Callable[[str], bool] | None
    ) -> Iterator[list[IndexFile]]:
        """Yields each release's files. `may_fit` filters them by what follows the version in a name."""
        for entries in map(_RELEASE.decode, self.encoded):
            yield [
                IndexFile(index, *parsed, self.url, entry)
                for entry in entries
                if not may_fit or may_fit(entry.filename.split("-", 2)[-1])
                if (parsed := parse_filename(entry.filename)) and parsed[0] == package
            ]


PAGES = PackedCache("pages", Page, version=2, root=index_cache_dir)


def read_page(transport: IndexTransport, index: str, where: Address, package: str) -> Page:
    """Returns the page as the index has it now. With --offline, returns the cached one."""
    url = f"{transport.take_credentials(where)}{package}/"
    what = f"the page for {package} on the index {index}"
    page = cached = PAGES.get(url)
    if page is None or not transport.offline:
        page = transport.transfer(what, lambda: _fetch(transport, where, url, package, cached))
    if page.may_be_cut:
        log.warning("%s has no proper end, so it may be cut short and lack newer versions", what)
    if cached and cached.encoded and not page.encoded:
        # Kept in the cache, so that an outage which answers 404 is pointed out for as long as it lasts.
        log.warning("%s is gone or empty, and had files before: an older version may be taken", what)
    elif page is not cached:
        PAGES.put(url, page)
    return page


def _fetch(transport: IndexTransport, where: Address, url: str, package: str, cached: Page | None) -> Page:
    """Returns `cached` itself if the page has not changed."""
    condition = {"If-None-Match": cached.etag} if cached and cached.etag else {}
    with transport.get(url, {"Accept": _ACCEPT, **condition}) as response:
        if cached and condition and response.status_code == 304:
            return cached
        url = urlsplit(transport.without_credentials(response.url, where))._replace(query="").geturl()
        if response.status_code in (404, 410) and _is_page_of(response.url, package):
            return Page(url, [])
        response.raise_for_status()
        if response.status_code not in (200, 203):
            raise BadResponse(f"it answered {response.status_code} {response.reason}")
        has_length = response.raw.chunked or response.raw.length_remaining is not None
        chunks, sha256 = _download(response)
    etag = response.headers.get("ETag")
    if cached and (cached.url, cached.etag, cached.sha256) == (url, etag, sha256):
        return cached
    body, may_be_cut = b"".join(chunks), False
    try:
        if "json" in response.headers.get("Content-Type", "").lower():
            entries = _json_entries(body, package)
        else:
            entries, may_be_cut = _html_entries(body, url, package, has_length)
        if transport.has_credentials:
            entries = [replace(each, url=transport.without_credentials(each.url, where)) for each in entries]
    except ValueError:
        raise BadResponse("it holds a link that is not a URL") from None
    return Page(url, _grouped(entries), etag, sha256, may_be_cut)


def _is_page_of(url: str, package: str) -> bool:
    """Returns False where a redirect has led to something else, such as a page to log in."""
    last = unquote(urlsplit(url).path).removesuffix("index.html").rstrip("/").rpartition("/")[2]
    return canonicalize_name(last) == canonicalize_name(package)


def _download(response: requests.Response) -> tuple[list[bytes], str]:
    chunks, checksum, size = [], hashlib.sha256(), 0
    for chunk in response.raw.stream(_CHUNK, decode_content=True):
        if (size := size + len(chunk)) > _MAX_PAGE_BYTES:
            raise BadResponse(f"it is larger than the limit of {_MAX_PAGE_BYTES // 2**20} MiB")
        chunks.append(chunk)
        checksum.update(chunk)
    return chunks, checksum.hexdigest()


def _grouped(entries: list[PageEntry]) -> list[msgspec.Raw]:
    releases: dict[Version, list[PageEntry]] = defaultdict(list)
    prefix: str | None = None
    for entry in entries:
        # Most wheels start with the same NAME-VERSION- as the one before, and need no parsing.
        if prefix is None or not entry.filename.startswith(prefix):
            text = version_text(entry.filename)
            version = public_version(text)
            release = releases[version] if version else []
            name = entry.filename.partition("-")[0]
            prefix = f"{name}-{text}-" if entry.filename.endswith(".whl") else None
        release.append(entry)
    return [msgspec.Raw(msgspec.msgpack.encode(releases[each])) for each in sorted(releases, reverse=True)]


def _json_entries(body: bytes, package: str) -> list[PageEntry]:
    try:
        page = msgspec.json.decode(body, type=_JsonPage)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadResponse(f"{_NO_PAGE} ({error})") from None
    if str(page.meta.api_version).partition(".")[0] != "1":
        raise BadResponse(f"it is in version {page.meta.api_version} of the API, and gpubake reads 1")
    if page.name and canonicalize_name(page.name) != canonicalize_name(package):
        raise BadResponse("the answer is another package's page")
    return page.files


def _html_entries(body: bytes, url: str, package: str, has_length: bool) -> tuple[list[PageEntry], bool]:
    """Returns the files, and whether the page may be cut short. Raises if it is, or is some other page.

    Any text parses as HTML. `has_length` says whether HTTP would have shown a connection that ended early.
    """
    from pypi_simple import RepositoryPage, UnsupportedRepoVersionError  # Slow to import.

    lower = body.lower()
    if b"<" not in body:
        raise BadResponse(_NO_PAGE if body.strip() else "the answer is empty")
    opened, closed = b"<html" in lower or b"<body" in lower, b"</html" in lower or b"</body" in lower
    in_a_tag = lower.rfind(b"<") > lower.rfind(b">") or lower.rfind(b"<a ") > lower.rfind(b"</a")
    if not closed and (in_a_tag or (opened and not has_length)):
        raise BadResponse("the answer was cut short")
    try:
        page = RepositoryPage.from_html(body, url)
    except UnsupportedRepoVersionError as error:
        raise BadResponse(str(error)) from None
    entries = [_entry(link.url, link.text, link.attrs) for link in page.links]
    has_files = any(canonicalize_name(each.filename).startswith(f"{package}-") for each in entries)
    if not has_files and opened and not closed:
        raise BadResponse("the answer was cut short")
    if not has_files and not page.repository_version and not _is_empty_listing(body, package):
        raise BadResponse(f"{_NO_PAGE}, but perhaps one to log in")
    return entries, not closed and (opened or not has_length)


def _entry(url: str, text: str, attributes: dict[str, str | list[str]]) -> PageEntry:
    address, _, fragment = url.partition("#")
    # pip goes by the URL, and a web server's own listing shortens the text.
    named = unquote(address.partition("?")[0].rpartition("/")[2])
    return PageEntry(
        filename=named if named != text and not parse_filename(text) and parse_filename(named) else text,
        url=address,
        hashes=Hashes(fragment.removeprefix("sha256=") if fragment.startswith("sha256=") else ""),
        yanked="data-yanked" in attributes,
        requires_python=str(attributes.get("data-requires-python", "")) or None,
        upload_time=str(attributes.get("data-upload-time", "")) or None,
    )


def _is_empty_listing(body: bytes, package: str) -> bool:
    """Returns whether a page without files is headed as a listing, or says nothing at all."""
    headings = [canonicalize_name(each.decode(errors="replace").strip()) for each in _HEADING.findall(body)]
    listing = re.compile(rf"((\S+: )?links for|index of|directory listing for) .*{package}.*|{package}")
    says_nothing = b"</" in body and not re.sub(rb"<[^<>]*>", b"", body).strip()
    return not _ASKS_OR_LEADS_ON.search(body) and (says_nothing or any(map(listing.fullmatch, headings)))
